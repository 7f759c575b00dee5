"""docs/reference/commands.md, from the Typer application."""

import inspect
import typing
from collections.abc import Iterator
from typing import Any, Literal

import typer

from recpod.cli.commands import app
from reference_pages.page import Page, code, names_in_words

_INTRODUCTION = """
This page lists every command with its arguments and flags. Add `--help` to a command to read the
same text in a terminal. The names that `--set` takes are in [Settings](settings.md), and the
matching calls are in the [Python API](python.md).
"""


def build() -> Page:
    page = Page("Commands", _INTRODUCTION)
    root = typer.main.get_command(app)
    commands = dict(_walk("recpod", root))
    page.add_table(
        ["command", "what it does"],
        (
            [f"[`{name}`](#{name.replace(' ', '-')})", _summary(command)]
            for name, command in commands.items()
            if name.count(" ") == 1
        ),
    )
    for name, command in commands.items():
        page.add(f"{'###' if name.count(' ') > 1 else '##'} {name}")
        page.add(page.describe(name, inspect.cleandoc(command.help or "")))
        parameters = [parameter for parameter in command.params if not parameter.hidden]
        parameters.sort(key=lambda parameter: not _is_argument(parameter))
        page.add(code(_usage(name, command, parameters), "text"))
        page.add_list(_entry(page, name, parameter) for parameter in parameters)
    return page


def _walk(name: str, command: Any) -> Iterator[tuple[str, Any]]:
    yield name, command
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _walk(f"{name} {word}", subcommand)


def _summary(command: Any) -> str:
    return " ".join((command.help or "").partition("\n\n")[0].split())


def _is_argument(parameter: Any) -> bool:
    return parameter.param_type_name == "argument"


def _usage(name: str, command: Any, parameters: list[Any]) -> str:
    if hasattr(command, "commands"):
        return f"{name} COMMAND ..."
    arguments = [_spelling(parameter) for parameter in parameters if _is_argument(parameter)]
    options = [parameter for parameter in parameters if not _is_argument(parameter)]
    flags = [_spelling(option) for option in options if option.required]
    if len(flags) < len(options):
        flags.append("[FLAGS]")
    takes_the_rest = command.context_settings.get("allow_interspersed_args") is False
    return " ".join([name, *(flags + arguments if takes_the_rest else arguments + flags)])


def _spelling(parameter: Any) -> str:
    if _is_argument(parameter):
        return parameter.metavar
    flags = ", ".join(parameter.opts)
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or 'CHOICE'}"


def _entry(page: Page, command: str, parameter: Any) -> str:
    spelling = _spelling(parameter)
    sentences = [page.describe_inline(f"{command} {spelling}", parameter.help)]
    if typing.get_origin(kind := parameter.type_descriptor.annotation) is Literal:
        sentences.append(f"Choices: {names_in_words(sorted(typing.get_args(kind)), 'or')}.")
    if parameter.required:
        sentences.append("Required.")
    elif parameter.default is not None and parameter.default is not False:
        sentences.append(f"Default: `{parameter.default}`.")
    if parameter.envvar:
        sentences.append(f"You can also set `{parameter.envvar}`.")
    return f"`{spelling}`: {' '.join(sentences)}"
