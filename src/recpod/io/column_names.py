"""What column names usually mean."""

import functools
import re

# For each role, groups of names from the surest to the least sure.
ROLE_NAMES = {
    "user": (
        "user userid uid useridx userkey",
        "customer customerid customerno household householdid visitor visitorid reviewerid member "
        "memberid client clientid account accountid username listener",
        "session sessionid",
    ),
    "item": (
        "item itemid iid aid itemidx itemkey parentasin",
        "product productid movie movieid sku skuid stockcode article articleid asin "
        "track trackid song songid book bookid isbn video videoid contentid businessid gameid",
        "productname itemname artist artistid title",
    ),
    "time": (
        "timestamp ts datetime eventtime eventtimestamp",
        "time unixtime unixreviewtime createdat created",
        "date tdat",
    ),
    "label": (
        "label",
        "click clicked isclick isclicked target converted conversion",
        "y",
    ),
}
_OTHER_NAMES = {"rating", "quantity", "price", "weight"}


def words(name: str) -> list[str]:
    """`CustomerID`, `customer id` and RecBole's `customer_id:token` give the same two words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r":(token|float)$", "", name))
    return re.findall(r"[^\W_]+", spaced.lower())


def plain(name: str) -> str:
    """The name in lower case, without spaces or marks."""
    return "".join(words(name))


@functools.lru_cache(4096)
def role_of(name: str) -> str | None:
    """The role, if this is one of its surer names."""
    sure = {role: " ".join(groups[:2]).split() for role, groups in ROLE_NAMES.items()}
    return next((role for role in sure if plain(name) in sure[role]), None)


def candidates(role: str, names: list[str]) -> list[str]:
    """The names that suggest `role` most surely."""
    for group in ROLE_NAMES[role]:
        if matching := [name for name in names if plain(name) in group.split()]:
            return matching
    if role == "time":
        for word in ("timestamp", "datetime", "date", "time"):
            if matching := [name for name in names if word in words(name)]:
                return matching
    return []


def surely_a_time(name: str, among_features: bool) -> bool:
    """Whether a column of this name holds times, whatever its values. `watch_time` may not."""
    joined, parts = plain(name), words(name)
    if among_features:
        return joined in (*ROLE_NAMES["time"][0].split(), "date")
    return joined in " ".join(ROLE_NAMES["time"]).split() or parts[-1] in ("date", "timestamp")


def is_known_name(name: str) -> bool:
    """Whether a cell with this text is very likely part of a header."""
    return bool(role_of(name)) or plain(name) in _OTHER_NAMES


def names_an_id(name: str) -> bool:
    """Whether numbers in a column of this name are labels for things, not amounts."""
    last = words(name)[-1:]
    if last in (["id"], ["code"], ["zip"], ["key"], ["no"]) or re.fullmatch(r"C[0-9]+", name):
        return True
    return bool(candidates("user", [name]) or candidates("item", [name]))
