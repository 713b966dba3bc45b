"""A seeded history of a model's use. `docs/trust.md` has the command for more."""

import pytest

from distfuse.capture import replay
from tests.replaying import allow_replays
from tests.trust import histories


@pytest.mark.filterwarnings("ignore")
def test_a_history_agrees_with_eager(monkeypatch):
    allow_replays(monkeypatch)
    histories.check(seed=0, length=25, costly=1)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
def test_a_history_notices_a_replay_that_overwrites_live_results(monkeypatch):
    allow_replays(monkeypatch)
    monkeypatch.setattr(replay.Capture, "is_idle", lambda _: True)
    with pytest.raises(AssertionError, match="off by"):
        histories.check(seed=0, length=0, first=["start"])
