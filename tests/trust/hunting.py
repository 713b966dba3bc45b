"""Runs many checks in worker processes, and totals their logs: `python -m tests.trust.hunting LOG...`.

A hunt is a sequence of *cases*. A worker turns a case into *items*: each is a key that names it in every run, and a
check that says how it went, or raises. So logs of any seeds, shards and machines add up, with each key counted once.
"""

import contextlib
import faulthandler
import gc
import itertools
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from multiprocessing.connection import wait
from pathlib import Path

FAILED = "FAILED"
MOST_CPU_SECONDS = 300  # For one item. Waiting for a kernel that never ends takes CPU time too.


def add_options(parser, jobs=True):
    if jobs:
        parser.add_argument("--jobs", type=int, default=1, help="worker processes; 0 runs in this one")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="append to this file, and skip what has passed in it")
    parser.add_argument("--cache", type=Path, help="keep plans and kernels in this folder, for later runs")
    parser.set_defaults(started=time.monotonic() - time.thread_time())  # Imports count towards `--seconds`.


def outcomes_in(*logs):
    """The last outcome of each key."""
    lines = (line for log in logs for line in Path(log).read_text().splitlines())
    return {entry["key"]: entry["outcome"] for entry in map(json.loads, lines)}


class Tally:
    """`done` has the keys that need no further run: those of this one, and those that have passed in the log."""

    def __init__(self, log):
        self.log, self.counts, self.begun = log, Counter(), set()
        earlier = outcomes_in(log) if log and log.exists() else {}
        self.done = {key for key, outcome in earlier.items() if outcome != FAILED}

    def add(self, key, outcome, detail=""):
        if key in self.done:
            return
        self.done.add(key)
        self.counts[outcome] += 1
        if outcome == FAILED:
            print(f"{FAILED} {key}: {detail}", flush=True)
        self.write(key, outcome, detail)

    def write(self, key, outcome, detail):
        if self.log:
            with self.log.open("a") as file:
                print(json.dumps({"key": key, "outcome": outcome, "detail": detail}), file=file)


def describe(error):
    reason = " ".join(str(error).split())[:600]
    return "\n".join([f"{type(error).__name__}: {reason}", *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def cache_for(options):
    with tempfile.TemporaryDirectory(prefix="distfuse-hunt-", ignore_cleanup_errors=True) as temporary:
        yield str(options.cache or temporary)


def hunt(cases, items_of, options, most=math.inf):
    """Gives the counts of this run. `items_of(case)` yields (key, description, check), the same each time.

    Items that are under way when the time is up count for nothing, so a later run with the same log takes them again.
    """
    tally, deadline = Tally(options.log), options.started + options.seconds
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with cache_for(options) as cache:
            if options.jobs:
                _in_workers([_Worker(items_of, cache, tally) for _ in range(options.jobs)], cases, deadline, most)
            else:
                prepare(cache)
                _in_this_process(cases, items_of, tally, deadline, most)
    finally:
        signal.signal(signal.SIGTERM, usual)
        print(dict(tally.counts), flush=True)
    return tally.counts


def _in_workers(workers, cases, deadline, most):
    cases, counts = iter(cases), workers[0].tally.counts

    def take_next(worker):
        """In the end, workers join the cases of others: some have over a thousand items."""
        under_way = (other.case for other in workers if other.case not in [None, *worker.cases])
        return worker.take(next(itertools.chain(cases, under_way), None))

    try:
        busy = list(filter(take_next, workers))
        while busy and counts.total() < most and (left := deadline - time.monotonic()) > 0:
            ready = wait([worker.pipe for worker in busy], min(left, 60))
            busy = [w for w in busy if w.pipe not in ready or w.listen() or take_next(w)]
    finally:
        processes = [worker.process for worker in workers if worker.process]
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


class _TimeIsUp(BaseException):
    """No `Exception`, which a check would take for its own failure."""


def _in_this_process(cases, items_of, tally, deadline, most):
    """Each item is printed before it runs, so that a crash or a sanitizer's report follows the one that caused it."""
    import torch

    def interrupt(*_):
        raise _TimeIsUp

    usual = signal.signal(signal.SIGALRM, interrupt)
    try:
        if deadline < math.inf:
            signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 0.001))
        for case in cases:
            for key, description, check in items_of(case):
                if key in tally.done:
                    continue
                print(key, description, flush=True)
                outcome, detail, usable = _run(check, description)
                if time.monotonic() > deadline:  # The interruption may have been swallowed, or turned into an error.
                    return
                tally.add(key, outcome, detail)
                if not usable or tally.counts.total() >= most:
                    return
            torch.compiler.reset()
    except _TimeIsUp:
        pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


def _run(check, description):
    """The outcome, its detail, and whether the GPU is still usable: after an illegal address, every call fails."""
    import torch

    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        try:
            outcome, detail = check(), ""
        except Exception as error:
            outcome, detail = FAILED, f"{describe(error)}\n{description}"
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return FAILED, f"the GPU failed: {describe(error)}\n{detail or description}", False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome, detail, True


class _Worker:
    """A process that is started again when it dies or loses the GPU, after the item in which that happened."""

    def __init__(self, items_of, cache, tally):
        self.arguments, self.tally, self.cases = (items_of, cache), tally, []
        self.process = self.pipe = self.case = self.item = None

    def take(self, case):
        self.case, self.item = case, None
        if case is None:
            return False
        self.cases.append(case)
        if self.process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_work, args=(theirs, *self.arguments), daemon=True)
            process.start()
            self.process = process
            theirs.close()
        self.pipe.send(case)
        return True

    def listen(self):
        """Handles one message, and tells whether the case goes on."""
        try:
            kind, *message = self.pipe.recv()
        except (EOFError, ConnectionError):
            return self._restart()
        if kind == "asks":
            self.item = None if message[0] in self.tally.done or message[0] in self.tally.begun else message
            self.tally.begun.add(message[0])
            self.pipe.send(self.item is not None)
        elif kind == "checked":
            outcome, detail, usable = message
            self.tally.add(self.item[0], outcome, detail)
            if not usable:
                self._end()
                return self.take(self.case)
            self.item = None
        return kind != "finished"

    def _end(self):
        process, self.process = self.process, None
        process.kill()
        process.join()
        self.pipe.close()
        return process.exitcode

    def _restart(self):
        self.process.join(1)
        code = self._end()
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        cause = f"over {MOST_CPU_SECONDS} seconds of CPU time" if cause == "SIGPROF" else cause
        key, description = self.item or (f"case {self.case}", "")
        self.tally.add(key, FAILED, f"the process ended: {cause}\n{description}")
        return self.item is not None and self.take(self.case)


def prepare(cache):
    """For a process that compiles thousands of small graphs."""
    import torch

    os.environ["DISTFUSE_CACHE_DIR"] = cache
    os.environ.setdefault("DISTFUSE_EXECUTOR", "triton" if torch.cuda.is_available() else "interpreter")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    faulthandler.enable()
    gc.freeze()
    gc.set_threshold(20_000)


def _work(pipe, items_of, cache):
    import tqdm

    tqdm.tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a worker that is killed would leak.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The hunt ends its workers.
    prepare(cache)
    with contextlib.suppress(EOFError, ConnectionError):  # The hunt is over.
        _serve(pipe, items_of)


def _serve(pipe, items_of):
    import torch

    while True:
        for key, description, check in items_of(pipe.recv()):
            pipe.send(("asks", key, description))
            if pipe.recv():
                outcome, detail, usable = _run(check, description)
                pipe.send(("checked", outcome, detail, usable))
                if not usable:
                    return
        torch.compiler.reset()
        pipe.send(("finished",))


def main():
    """A key's first word is its group."""
    groups = {}
    for key, outcome in outcomes_in(*sys.argv[1:]).items():
        groups.setdefault(key.split()[0], Counter())[outcome] += 1
        if outcome == FAILED:
            print(FAILED, key)
    for group, counts in sorted(groups.items()):
        print(f"{group}: {counts.total()}", dict(counts.most_common()))
    return any(counts[FAILED] for counts in groups.values())


if __name__ == "__main__":
    sys.exit(main())
