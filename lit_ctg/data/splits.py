"""A seeded split in which no text falls on both sides."""

from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from lit_ctg.data.reader import Reader
from lit_ctg.data.records import Record
from lit_ctg.data.source import Reading

SPLITS = ("train", "validation", "test")
TEXT_ROLES = ("text", "prompt", "messages", "source", "target")
UNASSIGNED = -1


class Splitter:
    """Notes 8 bytes for each text that passes, then gives every row its split."""

    def __init__(self, reader: Reader) -> None:
        self.reading = reader.reading
        roles = reader.roles
        self.columns = [role for role in TEXT_ROLES if role in roles.assigned] or roles.ambiguous.get("text", [""])
        self.keys, self.given = array("Q"), array("b")

    def note(self, record: Record) -> None:
        self.keys.extend(text_keys([record.values.get(name) for name in self.columns], self.reading.split_seed))
        self.given.append(SPLITS.index(record.split) if record.split else UNASSIGNED)

    def splits(self) -> NDArray[np.int8]:
        keys = np.frombuffer(self.keys, np.uint64).reshape(len(self.given), len(self.columns))
        return assign_splits(keys, np.frombuffer(self.given, np.int8), self.reading)


def text_keys(texts: Iterable[Any], seed: int) -> list[int]:
    """A hash of each text that ignores case and spacing. A missing text borrows its row's other key."""
    normal = [" ".join(str(text or "").casefold().split()) for text in texts]
    return [xxhash.xxh3_64_intdigest((text or max(normal)).encode(), seed) for text in normal]


def assign_splits(keys: NDArray[np.uint64], given: NDArray[np.int8], reading: Reading) -> NDArray[np.int8]:
    """An index into SPLITS for each row, from its texts' keys [N, R]. A split that the data lacks is cut from train.

    Rows that share a text, even through a chain of pairs, form a group and stay together. A
    group's side depends on its own texts alone, so reordering or adding other rows does not move it.
    """
    splits = np.maximum(given, 0)
    shares = {1: reading.validation_percent, 2: reading.test_percent}
    missing = [split for split, share in shares.items() if share and not (given == split).any()]
    rows = np.flatnonzero(splits == 0)
    if not missing or not len(rows):
        return splits
    texts, nodes = np.unique(keys[rows], return_inverse=True)  # texts ascend
    nodes = nodes.reshape(len(rows), -1)
    links = coo_array(
        (np.ones(nodes.size, bool), (nodes[:, 0].repeat(nodes.shape[1]), nodes.ravel())), (len(texts),) * 2
    )
    group_of_text = connected_components(links, directed=False)[1]
    lots = texts[np.unique(group_of_text, return_index=True)[1]] % 100  # from each group's least key
    side = np.zeros(len(lots), np.int8)
    for split in missing:
        start = 0 if split == 1 else shares[1]
        side[(lots >= start) & (lots < start + shares[split])] = split
    # In a tiny corpus chance may leave a side empty. It then takes one group from the largest.
    for split in missing + [0] * (sum(shares[split] for split in missing) < 100):
        largest = np.flatnonzero(side == np.bincount(side).argmax())
        if not (side == split).any() and len(largest) > 1:
            side[largest[0]] = split
    splits[rows] = side[group_of_text[nodes[:, 0]]]
    return splits
