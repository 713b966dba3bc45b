"""The runner behind the long commands in `docs/trust.md`."""

import argparse
import functools
import multiprocessing.spawn
import os
import signal
import subprocess
import time
import types
from pathlib import Path

import pytest

from tests import forking
from tests.trust import hunting

CHECKS = {
    "passes": lambda: "agreed",
    "raises": lambda: 1 / 0,
    "crashes": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "passed before": lambda: "ran again",
    "follows": lambda: "agreed",
}


@pytest.fixture(autouse=True)
def forked_workers():
    usual = multiprocessing.spawn.get_executable()
    multiprocessing.set_executable(forking.PYTHON)
    yield
    multiprocessing.set_executable(usual)


def items_of(_case):
    return [(key, "", check) for key, check in CHECKS.items()]


def options_of(*words):
    parser = argparse.ArgumentParser()
    hunting.add_options(parser)
    return parser.parse_args(list(map(str, words)))


@pytest.mark.long
def test_a_crash_fails_one_item_and_a_log_counts_each_once(tmp_path, capsys):
    options = options_of("--log", tmp_path / "log")
    earlier = hunting.Tally(options.log)
    earlier.add("passed before", "agreed")
    earlier.add("passes", hunting.FAILED)
    assert hunting.hunt(["a case", "the same items"], items_of, options) == {"agreed": 2, hunting.FAILED: 2}
    assert hunting.outcomes_in(options.log) == {
        key: hunting.FAILED if key in ("raises", "crashes") else "agreed" for key in CHECKS
    }
    assert "crashes: the process ended: SIGKILL" in capsys.readouterr().out


def meeting(folder):
    def wait_for_the_other(name):
        (folder / name).touch(exist_ok=False)
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)
        return "met"

    return [(name, "", functools.partial(wait_for_the_other, name)) for name in "ab"]


@pytest.mark.long
def test_workers_share_the_last_case_and_run_each_of_its_items_once(tmp_path):
    options = options_of("--jobs", 2, "--seconds", 120)
    options.started = time.monotonic()
    assert hunting.hunt([tmp_path], meeting, options) == {"met": 2}


def stalling(case, folder=None):
    def stall():
        print("stalling", flush=True)
        if folder:
            (folder / str(case)).touch()
        time.sleep(120)
        return "went on"

    yield f"passes {case}", "", lambda: "agreed"
    yield f"raises {case}", "", lambda: 1 / 0
    yield f"stalls {case}", "", stall


def start_stalling(*words):
    code = "import sys\nfrom tests.trust.test_hunting import *\n"
    code += "hunting.hunt(range(9), stalling, options_of(*sys.argv[1:]))"
    command = [forking.PYTHON, "-c", code, *map(str, words)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


@pytest.mark.long
@pytest.mark.parametrize("jobs", [0, 2])
def test_a_hunt_that_is_told_to_end_does_so_at_once_and_prints_its_counts(jobs):
    workers = max(jobs, 1)
    with start_stalling("--jobs", jobs) as process:
        stalled = (line for line in process.stdout if line == "stalling\n")
        for _ in range(workers):
            next(stalled)
        process.terminate()
        assert process.communicate(timeout=8)[0].splitlines()[-1] == str({"agreed": workers, "FAILED": workers})


@pytest.mark.parametrize("jobs", [0, 2])
def test_a_hunt_ends_at_its_limit_in_the_middle_of_an_item(jobs, tmp_path, monkeypatch, capsys):
    """The hunt's clock stands until every worker has stalled, and then passes the limit."""
    workers, options = max(jobs, 1), options_of("--jobs", jobs, "--seconds", 0.5)

    def clock():
        return options.started + (len(list(tmp_path.iterdir())) == workers)

    monkeypatch.setattr(hunting, "prepare", lambda _cache: None)
    monkeypatch.setattr(hunting, "time", types.SimpleNamespace(monotonic=clock))
    counts = hunting.hunt(range(9), functools.partial(stalling, folder=tmp_path), options)
    assert counts == {"agreed": workers, hunting.FAILED: workers}
    assert not multiprocessing.active_children()
    assert capsys.readouterr().out.splitlines()[-1] == str(dict(counts))
