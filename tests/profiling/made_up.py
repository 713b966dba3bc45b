"""Traces in kineto's format and ranks' files, with numbers that can be checked by hand."""

import itertools
import json

from distfuse.command import main
from distfuse.profiling import files
from distfuse.profiling.files import DEVICE, NETWORK, RankProfile, Row, Subject

BEGAN = 7_000_000.0


class Trace:
    def __init__(self):
        self.events, self.numbers = [{"ph": "M", "name": "process_name", "pid": 1, "tid": 0}], itertools.count(1)
        self.op("distfuse.start", 0, 0)

    def add(self, category, name, start, duration, thread, **args):
        when = {"ts": BEGAN + start, "dur": duration}
        self.events.append({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, **when, "args": args})

    def op(self, name, start, duration, thread=1, category="cpu_op"):
        self.add(category, name, start, duration, thread, **{"External id": (number := next(self.numbers))})
        return number

    def launch(self, at, *kernels, api="cudaLaunchKernel", thread=1, op=0):
        """Each kernel is (name, start, duration)."""
        args = {"correlation": next(self.numbers)} | ({"External id": op} if op else {})
        self.add("cuda_driver" if api == "cuLaunchKernel" else "cuda_runtime", api, at, 0.5, thread, **args)
        for name, start, duration in kernels:
            category = {"Memset": "gpu_memset", "Memcpy": "gpu_memcpy"}.get(name[:6], "kernel")
            self.add(category, name, start, duration, 7, **args)

    def stopped(self, at):
        self.op("distfuse.stop", at, 0)
        return {"baseTimeNanoseconds": 10**18, "traceEvents": self.events[::-1]}


def job(ranks, slow=None, fusions=3, name="fused_tanh", skew_us=0, idle_us=100):
    """Two steps on GPUs, eight ranks a host. Each fusion takes 1 ms, and the second one 4 ms on the slow rank.

    Then pairs of ranks reduce, and then the even and the odd ones, in 0.2 ms each. Hosts' clocks are `skew_us` apart.
    """
    texts = {"region": name, "module": name, "source": name, "ir": f"v1 = {name}", "code": f"def {name}"}
    subjects = [
        Subject(f"f{n}", "fusion", f"{name}{n}", direction="forward", registers=32, spills=0, **texts)
        for n in range(fusions)
    ]
    lag = 0 if slow is None else 3000
    work = idle_us + 1000 * fusions
    length = work + lag + 400
    for rank in range(ranks):
        times = [1000 + lag * (rank == slow and n == 1) for n in range(fusions)]
        arrives = idle_us + sum(times)
        paired = work + 200 + lag * (slow is not None and rank // 2 == slow // 2)
        spans, collectives = [], []
        for start in (0, length):
            for n, (before, time) in enumerate(zip(itertools.accumulate([start + idle_us, *times]), times)):
                spans.append((n, DEVICE, before, time))
            collectives.append((fusions, f"pair {rank // 2}", start + arrives, paired - arrives))
            collectives.append((fusions, f"side {rank % 2}", start + paired, length - paired))
        spans += [(row, NETWORK, start, duration) for row, _, start, duration in collectives]
        rows = [
            Row(x, 2, 10, 2 * time, 2e9 * (n + 1) / fusions, 2e9) for n, (x, time) in enumerate(zip(subjects, times))
        ]
        rows.append(Row(Subject("sum", "collective", "all_reduce"), 4, 10, 2 * (length - arrives), 1e6))
        rows.append(Row(Subject("launcher", "launcher", "launcher"), 2, 10, 0))
        rows.append(Row(Subject("idle", "idle", "idle"), 0, 0, 2 * idle_us))
        began = 10**18 + 1000 * skew_us * (rank // 8)
        facts = {"rank": rank, "ranks": ranks, "host": f"node{rank // 8}", "device": "GPU", "bandwidth": 2e12}
        yield RankProfile(rows, spans, collectives, [length, 2 * length], True, began, **facts)


def write(directory, profiles):
    directory.mkdir(exist_ok=True)
    for profile in profiles:
        files.write(directory, profile)
    return directory


def report(capsys, *arguments):
    capsys.readouterr()
    assert main(["report", *map(str, arguments)]) == 0
    printed = capsys.readouterr().out
    return json.loads(printed) if "--json" in arguments else printed
