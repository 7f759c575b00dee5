"""Definitions as the source files have them. Nothing is imported, so no framework is needed."""

import ast
import functools
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SOURCE = Path(__file__).parents[2] / "src"
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    module: str
    node: ast.ClassDef | Function


class Field(NamedTuple):
    node: ast.AnnAssign
    docstring: str | None


@functools.cache
def parse(module: str) -> ast.Module:
    path = _SOURCE.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text(encoding="utf-8"))


def public_names(module: str) -> list[str]:
    for node in parse(module).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    raise LookupError(f"{module} has no __all__.")


def find(module: str, name: str) -> Definition | None:
    """Follow imports to a class or a function. It is None if another package defines it."""
    for node in reversed(parse(module).body):
        if isinstance(node, ast.ClassDef | Function) and node.name == name:
            return Definition(module, node)
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("recpod"):
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return find(node.module, alias.name)
    return None


def method(owner: Definition, name: str) -> Function | None:
    """A method of the class or of a base. After overloads, it is the implementation."""
    for ancestor in _lineage(owner):
        for node in reversed(ancestor.body):
            if isinstance(node, Function) and node.name == name:
                return node
    return None


def fields(owner: Definition) -> dict[str, Field]:
    """The class's fields, with inherited ones first. A field's docstring is the string below it."""
    by_name = {}
    for ancestor in reversed(list(_lineage(owner))):
        for node, below in itertools.zip_longest(ancestor.body, ancestor.body[1:]):
            if isinstance(node, ast.AnnAssign):
                by_name[ast.unparse(node.target)] = Field(node, _docstring(below))
    return by_name


def _docstring(node: ast.stmt | None) -> str | None:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return inspect.cleandoc(str(node.value.value))
    return None


def _lineage(owner: Definition) -> Iterator[ast.ClassDef]:
    assert isinstance(owner.node, ast.ClassDef)
    yield owner.node
    for base in owner.node.bases:
        if ancestor := find(owner.module, ast.unparse(base)):
            yield from _lineage(ancestor)
