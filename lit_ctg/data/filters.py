"""Conditions on a column's value, such as `rating>=4`."""

import operator
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from lit_ctg.data.records import Record, as_text
from lit_ctg.data.roles import Roles, find_column
from lit_ctg.errors import UserError

ORDERINGS = {
    ">=": operator.ge,
    "≥": operator.ge,
    "<=": operator.le,
    "≤": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
CONDITION = re.compile(r"(.+?)(>=|<=|!=|==|[=<>≥≤≠])(.*)", re.DOTALL)


def as_label(value: Any) -> str:
    """Labels that differ only in case, outer spaces or how an accent is encoded are one, and so are 4 and 4.0."""
    label = unicodedata.normalize("NFC", as_text(value).strip().casefold())
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0", label)) else label


def as_number(value: Any) -> float | None:
    text = as_text(value).strip()
    # A decimal comma, unless it could mark thousands.
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+|\d+,(?!\d{3}$)\d+)([eE][-+]?\d+)?", text)
    return float(text.replace(",", ".")) if is_number else None


def condition(text: str, roles: Roles) -> Callable[[Record], bool]:
    """The column may be named by its role. A row with no value fails every ordering."""
    if not (parts := CONDITION.fullmatch(text)):
        raise UserError(f"Cannot read the condition {text}. Write it as domain=camera or rating>=4.")
    name, sign, wanted = (part.strip() for part in parts.groups())
    column = roles.assigned.get(name) if name not in roles.columns else None
    column = column or find_column(name, roles.columns)
    if sign not in ORDERINGS:
        label, should_match = as_label(wanted), sign in ("=", "==")
        return lambda record: (as_label(record.values.get(column)) == label) == should_match
    if (bound := as_number(wanted)) is None:
        raise UserError(f"The condition {text} needs a number after {sign}.")

    def compare(record: Record) -> bool:
        value = record.values.get(column)
        if (number := as_number(value)) is None and as_text(value).strip():
            raise UserError(
                f"{record.place}: {column} is {value!r:.40}, but {text} needs a plain number. Mend the row."
            )
        return number is not None and ORDERINGS[sign](number, bound)

    return compare
