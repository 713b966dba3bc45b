"""The runner behind the long commands in `docs/trust.md`."""

import argparse
import math
import os
import signal

from tests.trust import hunting

CHECKS = {
    "passes": lambda: "agreed",
    "raises": lambda: 1 / 0,
    "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "passed before": lambda: "ran again",
    "follows": lambda: "agreed",
}


def items_of(_case):
    return [(key, "", check) for key, check in CHECKS.items()]


def test_a_crash_fails_one_item_and_a_log_counts_each_once(tmp_path, capsys):
    options = argparse.Namespace(jobs=1, seconds=math.inf, log=tmp_path / "log")
    earlier = hunting.Tally(options.log)
    earlier.add("passed before", "agreed")
    earlier.add("passes", hunting.FAILED)
    assert hunting.hunt(["a case", "the same items"], items_of, options) == {"agreed": 2, hunting.FAILED: 2}
    assert hunting.outcomes_in(options.log) == {
        key: hunting.FAILED if key in ("raises", "crashes") else "agreed" for key in CHECKS
    }
    assert "crashes: the process ended: SIGKILL" in capsys.readouterr().out
