"""docs/reference/python.md, from the signatures and docstrings in the source files."""

import ast
import re

from reference_pages import source
from reference_pages.page import Page, code

_LOADED = {
    "Recommender": "recpod.tasks.next_item.recommender",
    "ActionRanker": "recpod.tasks.actions.ranker",
    "Ranker": "recpod.tasks.rows.ranker",
    "Server": "recpod.serving.server",
}
_RESULTS = ("Result", "Items", "Candidates", "Scores", "Comparison", "Trials")
_FRAMEWORKS = ("jax", "tensorflow", "torch")
_METHODS = {
    "Recommender": "recommend recommend_all similar similar_all update_items dense_inputs",
    "ActionRanker": "rank dense_inputs",
    "Ranker": "predict dense_inputs",
    "Server": "wait stop",
    "Result": "to_pandas to_arrow",
    "Encoder": "mix",
    "ActionEncoder": "mix",
    "RankingModel": "__call__",
    "FittedModel": "fit score score_empty",
    "ModelConfig": "for_data",
    "Dropout": "at",
    "Remat": "wrap actions",
    "Pod": "run train setup sync logs check status holders kill",
    "Store": "from_hps add table names remove apply follow close",
    "Table": "lookup pooled prefetch upsert delete version info counters close",
    "Feed": "catch_up wait stop counters",
    "DeviceCache": "lookup counters",
    "Keys": "of",
    "Bags": "of",
}
"""The public methods of each class. All others are internal."""
_MADE_BY_RECPOD = {*_LOADED, *_RESULTS, "Table", "Feed", "Columns", "Rules"}
"""Users do not construct these classes, so the page shows no constructor."""
_WIDTH = 100


def build() -> Page:
    page = Page("Python API")
    page.add(_module_docstring(page, "recpod"))
    page.add("## Shared arguments", _module_docstring(page, "recpod.api"))
    _add(page, "recpod.api", "Columns")
    _add(page, "recpod.inference.routes", "Rules")
    page.add("## Calls and errors")
    for name in sorted(source.public_names("recpod"), key=lambda name: name[0].isupper()):
        _add(page, "recpod", name, "recpod.")
    page.add("## Loaded models and servers")
    for name, module in _LOADED.items():
        _add(page, module, name)
    page.add("## Results", _module_docstring(page, "recpod.results"))
    for name in _RESULTS:
        _add(page, "recpod.results", name)
    _add_public_names(page, "recpod.plugins")
    page.add("## `recpod.hardware.remat`")
    _add(page, "recpod.hardware.remat", "Remat")
    _add_public_names(page, "recpod.pod")
    _add_public_names(page, "recpod.store")
    _add(page, "recpod.store.hps.kafka", "Feed")
    _add_layers(page)
    return page


def _module_docstring(page: Page, module: str) -> str:
    return page.describe(module, ast.get_docstring(source.parse(module)))


def _add_module(page: Page, module: str) -> None:
    page.add(f"## `{module}`", _module_docstring(page, module))


def _add_public_names(page: Page, module: str) -> None:
    _add_module(page, module)
    for name in source.public_names(module):
        _add(page, module, name)


def _add_layers(page: Page) -> None:
    common = ("Init", "Shutdown")
    _add_module(page, "recpod.layers")
    for name in common:
        _add(page, "recpod.layers.runtime", name)
    for framework in _FRAMEWORKS:
        module = f"recpod.layers.{framework}"
        _add_module(page, module)
        for name in source.public_names(module):
            if name not in common:
                _add(page, module, name, f"{framework}.")


def _add(page: Page, module: str, name: str, prefix: str = "") -> None:
    definition = source.find(module, name)
    assert definition, f"{module} has no {name}."
    node, title = definition.node, prefix + name
    page.add(f"### `{title}`")
    if not isinstance(node, ast.ClassDef):
        page.add(code(_signature(title, node)), page.describe(title, ast.get_docstring(node)))
        return
    constructor = source.method(definition, "__init__")
    fields = source.fields(definition) if _is_record(node) else {}
    if name not in _MADE_BY_RECPOD:
        if constructor:
            page.add(code(_signature(name, constructor)))
        elif fields:
            page.add(code(_layout(name, _field_parameters(node, fields))))
    page.add(page.describe(title, ast.get_docstring(node)))
    page.add_list(
        f"`{field}` (`{_text(written.node.annotation)}`): "
        + page.describe_inline(f"{title}.{field}", written.docstring)
        for field, written in fields.items()
    )
    if name.endswith("LookupLayer"):
        calls = (source.method(definition, call) for call in ("__call__", "call", "forward"))
        page.add("Call a layer like this:", code(_signature("layer", next(filter(None, calls)))))
    for method_name in _METHODS.get(name, "").split():
        method, qualified = source.method(definition, method_name), f"{name}.{method_name}"
        assert method, f"There is no {qualified}."
        page.add(f"#### `{qualified}`", code(_signature(method_name, method)))
        page.add(page.describe(qualified, ast.get_docstring(method)))


def _is_record(node: ast.ClassDef) -> bool:
    marks = " ".join(map(ast.unparse, node.decorator_list + node.bases))
    return bool(re.search("dataclass|NamedTuple|TypedDict", marks))


def _field_parameters(node: ast.ClassDef, fields: dict[str, source.Field]) -> list[str]:
    is_keyword_only = "kw_only=True" in " ".join(map(ast.unparse, node.decorator_list))
    parameters = ["*"] if is_keyword_only else []
    for name, field in fields.items():
        default = field.node.value
        if isinstance(default, ast.Call):  # `bounded(default, ...)`, or a field with a factory
            default = default.args[0] if default.args else ast.Constant(...)
        parameters.append(name if default is None else f"{name}={_text(default)}")
    return parameters


def _signature(name: str, function: source.Function) -> str:
    arguments = function.args
    decorators = set(map(ast.unparse, function.decorator_list))
    returns = _text(function.returns) if function.returns else "None"
    if "property" in decorators:
        return f"{name}: {returns}"
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        _parameter(argument, default)
        for argument, default in zip(arguments.args, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg or arguments.kwonlyargs:
        parameters.append("*" + (_parameter(arguments.vararg) if arguments.vararg else ""))
    parameters += map(_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append("**" + _parameter(arguments.kwarg))
    call = _layout(name, parameters, "" if function.name == "__init__" else f" -> {returns}")
    return f"@classmethod\n{call}" if "classmethod" in decorators else call


def _parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    annotation = f": {_text(argument.annotation)}" if argument.annotation else ""
    return argument.arg + annotation + (f" = {_text(default)}" if default else "")


def _layout(name: str, parameters: list[str], returns: str = "") -> str:
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) <= _WIDTH:
        return line
    return "\n".join(
        [f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){returns}"]
    )


def _text(expression: ast.expr) -> str:
    return ast.unparse(expression).replace("'", '"')
