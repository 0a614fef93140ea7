import pytest
import torch

from lit_ctg.models import cores


@pytest.mark.parametrize(
    ("count", "others", "most", "threads"),
    [(2, 0.1, 2, 2), (2, 0.67, 2, 1), (2, 1.9, 2, 1), (16, 3, 8, 8), (8, 4, 8, 4)],
)
def test_threads_fit_the_free_cores(count, others, most, threads):
    assert cores.threads_for(count, others, most) == threads


@pytest.mark.parametrize(("is_fixed", "expected"), [(False, [3, 4]), (True, [])])
def test_threads_follow_the_load_unless_the_user_has_set_them(is_fixed, expected, monkeypatch):
    sharing, chosen, spent, clock = cores.CoreSharing(), [], iter([0, 2, 2, 2]), iter([0, 0.5, 2, 4, 6])
    if not is_fixed:
        monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(cores, "time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr(sharing, "_spent_by_others", spent.__next__)
    monkeypatch.setattr(torch, "get_num_threads", lambda: [4, *chosen][-1])
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    sharing.start()
    for _ in range(4):
        sharing.adjust()
    assert chosen == expected
