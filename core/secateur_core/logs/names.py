"""Column names, matched without regard to letter case or spacing."""

import re
from collections.abc import Iterable, Sequence

from secateur_core.errors import InputError

ID_WORDS = {"id", "ids", "uid", "uuid", "key", "code", "hash", "zip", "sku", "user", "item"}
QUANTITY_WORDS = {"count", "cnt", "num", "n", "total", "price", "amount", "age", "duration", "cents"}
_UNIT_WORDS = {"user", "uid", "userid", "device", "visitor", "cookie", "session", "customer", "member", "ip"}
_ABOUT_IDS = {"id", "hash", "hashed", "key", "uuid", "no", "number", "name", "address", "anonymous"}


def folded(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).casefold()


def numbered(position: int) -> str:
    return f"column_{position + 1}"


def words(name: str) -> set[str]:
    """`userID` and `user_id` both have the words user and id."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def is_named_as_id(name: str) -> bool:
    return bool(words(name) & ID_WORDS)


def names_units(name: str) -> bool:
    """Such as `user_id` and `device_ip`, and not `user_city`."""
    return bool(own := words(name) - _ABOUT_IDS) and own <= _UNIT_WORDS


def listed(names: Iterable[str], most: int = 50, longest: int = 60) -> str:
    shown = [repr(name[:longest]) for name in names]
    return ", ".join(shown[:most]) + (", …" if len(shown) > most else "")


def find_name(wanted: str, names: Sequence[str], where: object) -> str:
    """The table's own spelling of a name."""
    if wanted in names:
        return wanted
    matches = [name for name in names if folded(name) == folded(wanted)]
    if len(matches) > 1:
        raise InputError(f"In {where}, {wanted!r} could be any of {listed(matches)}. Give the exact name.")
    if not matches:
        raise InputError(f"{where} has no column {wanted!r}. Its columns: {listed(names)}.")
    return matches[0]
