"""Errors that name a Python call's arguments. Each message is written once, with the flags."""

import functools
import json
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from recpod.errors import RecpodError

P = ParamSpec("P")
T = TypeVar("T")

_SAME_NAMES = """allow block cap cases context delta force format from-table grpc-port histories
    history history-age history-length horizon host http-port index item item-col items keep
    key-bytes label-col lists memory metrics-port min-recall minutes model model-control-mode name
    out preset profile quantize ray refit replace retriever rows seen session-col skip-bad slices
    split test time-col tls-cert tls-key to tolerance url user user-col users warm-start weight-col
    where workers"""
ARGUMENTS = {flag: flag.replace("-", "_") for flag in _SAME_NAMES.split()} | {
    "action": "actions",
    "admin-token-file": "admin_token",
    "all": "all_users",
    "categorical-col": "categorical_cols",
    "ignore-col": "ignore_cols",
    "load-model": "load_models",
    "multi-hot-col": "multi_hot_cols",
    "numeric-col": "numeric_cols",
    "set": "settings",
}
"""By flag. One that is not here belongs to another program, or has no argument."""
_LISTS = {"actions", "where", "categorical_cols", "numeric_cols", "multi_hot_cols", "ignore_cols"}
_SWITCHES = {"all_users", "delta", "force", "index", "profile", "refit", "replace", "skip_bad"}
_CHOICES = "last|time|explicit|onnx|recpod|triton|popularity|dlrm|hstu-rank|[0-9]+d?"
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_PARTS = re.compile(
    rf"""`[^`]*`|(?<!\w)(?:{_QUOTED})|recpod\ [a-z]+\ .*  # commands and users' values stay
    |--set\ (?P<setting>[a-z]+\.\w+)=(?P<value>{_QUOTED}|\S*?(?=[.,]?(?:\s|$)))
    |(?<![\w/-])--(?P<flag>[a-z-]+)(?:\ (?P<given>{_QUOTED}|(?:{_CHOICES})(?![\w/-]|\.\w)))?
    |(?<![\w/])(?P<data>DATA)(?![\w/]|\.\w)""",
    re.VERBOSE,
)


def in_python_terms(message: str, arguments: dict[str, str]) -> str:
    def translated(match: re.Match[str]) -> str:
        if match["data"]:
            return "`data`"
        if match["setting"]:
            return f'`settings={{"{match["setting"]}": {_literal(match["value"])}}}`'
        if not (name := arguments.get(match["flag"])):
            return match[0]
        if match["given"]:
            value = _literal(match["given"])
            return f"`{name}=[{value}]`" if name in _LISTS else f"`{name}={value}`"
        return f"`{name}=True`" if name in _SWITCHES or name == "all_items" else f"`{name}`"

    return _PARTS.sub(translated, message)


def _literal(text: str) -> str:
    if text.startswith(("'", '"')) or re.fullmatch(r"0|[1-9][0-9]*|0\.[0-9]*[1-9]", text):
        return text
    words = {"true": "True", "false": "False", "": "..."}
    return words.get(text) or json.dumps(text, ensure_ascii=False)


def naming_arguments(**renamed: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a public call. `renamed` has its arguments by flag, where they are not the usual ones."""

    def decorate(call: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(call)
        def public_call(*positional: P.args, **named: P.kwargs) -> T:
            try:
                return call(*positional, **named)
            except RecpodError as error:
                error.with_flags = message = error.with_flags or str(error)
                error.args = (in_python_terms(message, ARGUMENTS | renamed),)
                raise

        return public_call

    return decorate
