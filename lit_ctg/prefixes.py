"""What two texts, conversations or runs of tokens begin with."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, one, other, strict=False)))
