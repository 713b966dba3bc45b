import pytest

from distfuse.mesh.watchdog import Ledger, greeted_rank


@pytest.fixture
def ledger():
    return Ledger(timeout=10, groups={"all": frozenset({0, 1, 2}), "pair": frozenset({1, 2})})


def test_a_rank_may_run_ahead_and_end_and_nothing_is_kept(ledger):
    ops = ["a", "b", "a"]
    verdicts = [ledger.enter(0, "all", op, 0) for op in ops] + [ledger.end(0)]
    verdicts += [ledger.enter(rank, group, op, 1) for group in ("pair", "all") for op in ops for rank in (1, 2)]
    assert not any(verdicts)
    assert (ledger.open, ledger.overdue(100)) == ({}, None)


def test_waiting_for_a_rank_that_has_ended_is_an_error_in_either_order(ledger):
    assert ledger.enter(1, "pair", "a", 0) is None
    assert ledger.end(2) == "rank 2 ended without joining rank 1 in a."
    assert ledger.enter(0, "all", "b", 0) == "rank 2 ended without joining rank 0 in b."


def test_ranks_that_wait_for_each_other_in_different_groups_are_both_named(ledger):
    for rank, group, op in [(0, "all", "a"), (1, "all", "a"), (2, "pair", "b")]:
        ledger.enter(rank, group, op, 0)
    assert ledger.overdue(9) is None
    assert "rank 2 never arrived at a, entered by ranks 0, 1" in ledger.overdue(11)
    assert "rank 1 never arrived at b, entered by rank 2" in ledger.overdue(11)


def test_plans_labels_are_compared_only_between_ranks_that_have_one(ledger):
    assert not any(ledger.enter(rank, "all", "a", 0, mark) for rank, mark in enumerate(["x", "", "x"]))
    verdicts = [ledger.enter(rank, "all", "a", 0, mark) for rank, mark in enumerate(["", "x", "y"])]
    assert verdicts[:2] == [None, None] and "a: rank 1 at x, but rank 2 at y" in verdicts[2]


def test_only_the_jobs_token_admits_a_rank():
    assert [greeted_rank(line, "secret") for line in (b"secret 3", b"other 3", b"", b"\xff")] == [3, None, None, None]
