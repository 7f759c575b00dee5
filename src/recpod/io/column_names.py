"""What column names usually mean. A name only suggests a role: `evidence/` counts to decide."""

import functools
import re

_SESSIONS = "session sessionid usersession visitid"
_BASKETS = (
    "basket basketid cartid orderid orderno ordernumber invoice invoiceid invoiceno invoicenumber "
    "transactionid receiptid"
)
# For each role, groups of names from the surest to the least sure.
ROLE_NAMES = {
    "user": (
        "user userid uid useridx userkey",
        "customer customerid customerno household householdid visitor visitorid reviewerid member "
        "memberid client clientid account accountid username listener buyer buyerid",
        _SESSIONS,
        _BASKETS,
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
_GUEST_NAMES = ("anonymousid cookieid visitorid", _SESSIONS, _BASKETS)
"""What may tell one guest from another."""
_OTHER_NAMES = {"rating", "quantity", "price", "weight"}
_DECLARED_TYPE = re.compile(r":(token|float|token_seq|float_seq)$")
"""RecBole's headers give each column's type, as in `item_id:token`."""


def words(name: str) -> list[str]:
    """`CustomerID`, `customer id` and RecBole's `customer_id:token` give the same two words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _DECLARED_TYPE.sub("", name))
    return re.findall(r"[^\W_]+", spaced.lower())


def plain(name: str) -> str:
    """The name in lower case, without spaces or marks."""
    return "".join(words(name))


def has_word(name: str, among: str) -> bool:
    """Whether the name has one of these words, which spaces separate."""
    return not set(words(name)).isdisjoint(among.split())


def declared_type(name: str) -> str | None:
    match = _DECLARED_TYPE.search(name)
    return match[1] if match else None


@functools.lru_cache(4096)
def role_of(name: str) -> str | None:
    """The role, if this is one of its surer names."""
    sure = {role: " ".join(groups[:2]).split() for role, groups in ROLE_NAMES.items()}
    return next((role for role in sure if plain(name) in sure[role]), None)


def candidate_groups(role: str, names: list[str]) -> list[list[str]]:
    """The names that suggest `role`, in groups from the surest to the least sure."""
    known = _GUEST_NAMES if role == "session" else ROLE_NAMES[role]
    groups = ([name for name in names if plain(name) in group.split()] for group in known)
    return [group for group in groups if group]


def candidates(role: str, names: list[str]) -> list[str]:
    """The names that suggest `role` most surely."""
    return next(iter(candidate_groups(role, names)), [])


def names_a_basket(name: str) -> bool:
    return plain(name) in _BASKETS.split()


def names_a_visit(name: str) -> bool:
    """Whether it is a session's or a basket's."""
    return names_a_basket(name) or plain(name) in _SESSIONS.split()


def is_known_name(name: str) -> bool:
    """Whether a cell with this text is very likely part of a header."""
    return bool(role_of(name)) or plain(name) in _OTHER_NAMES


def names_an_id(name: str) -> bool:
    """Whether numbers in a column of this name are labels for things, not amounts."""
    last = words(name)[-1:]
    if last in (["id"], ["code"], ["zip"], ["key"], ["no"]) or re.fullmatch(r"C[0-9]+", name):
        return True
    return bool(candidates("user", [name]) or candidates("item", [name]))
