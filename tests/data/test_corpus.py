import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_ctg import UserError
from lit_ctg.data import corpus as corpus_module
from lit_ctg.data import loaders
from lit_ctg.data.corpus import Corpus
from lit_ctg.data.prompts import read_prompts
from lit_ctg.data.reader import Reader
from lit_ctg.data.source import Reading
from lit_ctg.data.splits import SPLITS
from tests import tiny
from tests.helpers import write_rows


def corpus_of(path, needs=("text",), **options):
    return Corpus(Reader(path, Reading(**options)), needs)


def sides(corpus, *roles):
    return [{corpus[row][role].lower().strip() for row in corpus.split(name) for role in roles} for name in SPLITS]


def test_no_sentence_of_any_pair_falls_on_two_sides(tmp_path):
    draw = random.Random(0)
    rows = [{"source": f"s {draw.randrange(6000)}", "target": f" S {draw.randrange(6000)}"} for _ in range(2000)]
    corpus = corpus_of(write_rows(tmp_path / "a.jsonl", rows), ["source", "target"])
    assert all(not one & other for one, other in combinations(sides(corpus, "source", "target"), 2))
    assert [len(corpus.split(name)) for name in SPLITS] == pytest.approx([1600, 200, 200], abs=90)


def test_the_split_depends_on_the_seed_and_the_text_alone(tmp_path):
    rows = tiny.reviews(300)
    path = write_rows(tmp_path / "a.jsonl", rows)
    whole = sides(corpus_of(path), "text")
    part = sides(corpus_of(write_rows(tmp_path / "b.jsonl", rows[:100:-1] * 2)), "text")
    assert all(some <= every for some, every in zip(part, whole, strict=True))
    assert sides(corpus_of(path, split_seed=1), "text") != whole
    assert {prompt.content.lower() for prompt in read_prompts(path, split="test")} == whole[2]


def test_a_missing_split_is_cut_from_train_even_in_a_tiny_corpus(tmp_path):
    rows = tiny.reviews(5)
    write_rows(tmp_path / "train.jsonl", rows[:3])
    write_rows(tmp_path / "test.jsonl", rows[3:])
    corpus = corpus_of(tmp_path)
    assert corpus.split("test").tolist() == [3, 4]
    assert sorted([*corpus.split("train"), *corpus.split("validation")]) == [0, 1, 2]


def test_gaps_are_reported_also_from_the_cache_and_a_missing_column_is_an_error(tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr(corpus_module.log, "warning", lambda _, omission: warnings.append(omission))
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a"}, {"text": " "}, {"text": None}])
    assert len(corpus_of(path)) == len(corpus_of(path)) == 1
    assert warnings == [f"rows with an empty text: 2 (first: {path}, line 2)"] * 2
    with pytest.raises(UserError, match="line 2: the row has no text"):
        len(corpus_of(write_rows(path, [{"text": "a"}, {"txet": "b"}])))


def test_tokens_are_right_across_blocks_and_never_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "BLOCK_BYTES", 500)
    path = write_rows(tmp_path / "a.jsonl", tiny.reviews(40))

    def check(tokenizer, max_length=None):
        tokens = corpus_of(path).tokens("text", tokenizer, max_length)
        expected = [tokenizer.encode(record.values["text"])[:max_length] for record in Reader(path)]
        assert [tokens[row] for row in range(len(tokens))] == expected
        assert tokens.lengths().tolist() == list(map(len, expected))

    check(tiny.byte_level())
    check(tiny.byte_level(), max_length=4)
    check(tiny.byte_level(300))
    stat = path.stat()
    path.write_text(path.read_text().replace("good", "nice"))  # the same size and time
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    check(tiny.byte_level())


def test_concurrent_readers_prepare_once_and_a_failed_write_leaves_nothing(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", tiny.reviews(777))
    writes, write = [], corpus_module._write

    def failing(blocks):
        yield next(blocks)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(corpus_module, "_write", lambda path, kind, blocks: write(path, kind, failing(blocks)))
    with pytest.raises(UserError, match="No space"):
        len(corpus_of(path))
    monkeypatch.setattr(corpus_module, "_write", lambda *args: writes.append(write(*args)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: list(corpus_of(path)), range(4))) == [tiny.reviews(777)] * 4
    assert len(writes) == 1


def batches_of(rank, world, count, size, lengths=None):
    loader = loaders.TrainingBatches(np.arange(count), np.ndarray.tolist, size, 0, lengths)
    loader.rank, loader.world = rank, world
    return loader


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.integers(0, 30))
def test_an_epoch_covers_every_row_and_resumes_anywhere(count, size, world, served):
    epoch = [list(batches_of(rank, world, count, size)) for rank in range(world)]
    seen = [row for batches in epoch for batch in batches for row in batch]
    assert set(seen) == set(range(count))
    assert len(seen) < count + world
    assert all(all(batches) and len(batches) == len(epoch[0]) for batches in epoch)
    unbroken, resumed = batches_of(0, world, count, size), batches_of(0, world, count, size)
    stream = [batch for _ in range(32) for batch in unbroken]
    resumed.load_state_dict({"served": served})
    assert list(resumed) == stream[served : served + len(resumed)]


def test_batches_are_grouped_by_length_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(1, 500, 2000)
    loader = batches_of(0, 1, 2000, 8, lengths)
    first, second = list(loader), list(loader)
    assert sum(lengths[batch].max() * len(batch) for batch in first) < 1.05 * lengths.sum()
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
