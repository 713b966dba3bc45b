"""Times a LoRA training step under distfuse and its peers, beside the floor that they all share.

Each row runs in a process of its own, and is timed only once its loss and gradients agree with eager's.
"""

import argparse
import contextlib
import importlib.machinery
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from agreement import FP8_NOISE, distance, objection
from chart import draw_budgets, draw_chart
from harness import BenchmarkError, default_device, make_report, positive, read_report, write_report
from table import make_table
from workloads import find_workload

PEER_MODULES = {"liger": "liger_kernel", "unsloth": "unsloth"}
SYSTEMS = ("floor", "eager", "distfuse", "inductor", "inductor-graphs", "inductor-blocks", "inductor-tuned")
SYSTEMS_AND_PEERS = (*SYSTEMS, *PEER_MODULES)
CACHES = ("DISTFUSE_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "UNSLOTH_COMPILE_LOCATION")

Row = dict[str, Any]


@dataclass(frozen=True)
class Running:
    row: Row
    process: subprocess.Popen[bytes]
    connection: Connection
    log: Path
    started: float


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    for mode, purpose in [
        ("time", "time each system's step"),
        ("accuracy", "measure how far bf16 gradients are from fp32's"),
        ("trainer", "time a stock Trainer against the bare loop"),
    ]:
        add = modes.add_parser(mode, help=purpose).add_argument
        add("workloads", nargs="+", metavar="WORKLOAD[+VARIANT][:SYSTEM,...]", help=", ".join(SYSTEMS_AND_PEERS))
        add("--steps", type=positive, default=20, help="timed steps")
        add("--jobs", type=positive, default=1, help="rows that warm up side by side; each is still timed alone")
        add("--json", type=Path, help="write the report here, anew after each row")
        add("--cache", type=Path, help="keep compilers' caches here, so that a second run shows the warm start")
        add("--logs", type=Path, help="keep each row's output here")
        add("--timeout", type=positive, default=900, help="seconds that a row may take to warm up, and to be timed")
        add("--profile", action="store_true", help="also give the time of a step's GPU kernels, and list them")
        add("--time-anyway", action="store_true", help="time rows that disagree with eager too; they stay failures")
        add("--untimed-eager", action="store_true", help="eager's rows take one step each, in turn, for the check")
        add("--peers", type=Path, help="a folder with Liger and Unsloth, which only their rows import from")
        add("--tokenizer", default="openai-community/gpt2", help="any tokenizer: Unsloth loads no model without one")
    add = modes.add_parser("chart", help="draw reports as SVG").add_argument
    add("reports", nargs="+", type=Path)
    add("--svg", type=Path, required=True)
    add("--only", nargs="+", metavar="WORKLOAD", help="leave the other workloads out")
    add("--by-memory", action="store_true", help="one model's times against its budgets, in place of bars")
    modes.add_parser("table", help="print reports as a Markdown table").add_argument("reports", nargs="+", type=Path)
    return parser.parse_args()


def unfit(name: str, system: str, peers: Path | None) -> str | None:
    """Why the system cannot run the workload here, if so."""
    workload = find_workload(name)
    if system == "floor" and not workload.has_floor:
        return "only dense models with fixed shapes and full attention have a floor"
    if system not in PEER_MODULES:
        return None
    if not importlib.machinery.PathFinder.find_spec(
        PEER_MODULES[system], [*sys.path, *([str(peers)] if peers else [])]
    ):
        return "it is not installed (see --peers)"
    if not torch.cuda.is_available():
        return "it needs a GPU"
    is_foreign = system == "unsloth" and set(workload.variants) - {"checkpoint"}
    return "it takes no variant but +checkpoint" if is_foreign else None


def list_rows(mode: str, requests: list[str], peers: Path | None) -> list[Row]:
    """Within a workload, the rows that others are compared with come first."""
    pairs = []
    for request in requests:
        name, _, named = request.partition(":")
        rival = find_workload(name).rival
        usual = ["floor", "distfuse", rival, *PEER_MODULES] if mode == "time" else ["distfuse"]
        pairs += [(name, "fp32")] * (mode == "accuracy") + [(name, "eager")]
        for system in named.split(",") if named else usual:
            if system not in SYSTEMS_AND_PEERS or (system == "floor" and mode != "time"):
                raise BenchmarkError(f"Cannot run {system} here. Choose from {', '.join(SYSTEMS_AND_PEERS[1:])}.")
            if not (reason := unfit(name, system, peers)):
                pairs.append((name, system))
            elif named:
                raise BenchmarkError(f"Leave {system} out of {request}: {reason}.")
            else:
                print(f"{name}: no {system} row, as {reason}.")
    return [{"workload": name, "system": system} for name, system in dict.fromkeys(pairs)]


def probe_path(scratch: Path, workload: str, system: str) -> Path:
    return scratch / f"{workload}-{system}.pt"


def is_untimed(row: Row, options: argparse.Namespace) -> bool:
    return options.mode == "accuracy" or (options.untimed_eager and row["system"] == "eager")


@contextlib.contextmanager
def start(row: Row, options: argparse.Namespace, scratch: Path) -> Iterator[Running]:
    label = f"{row['workload']}-{row['system']}"
    cache = (options.cache or scratch).resolve() / label
    row["cache"] = "warm" if cache.exists() else "cold"
    environment = os.environ | {name: str(cache / name.lower()) for name in CACHES}
    environment |= {"UNSLOTH_DISABLE_STATISTICS": "1", "PYTHONUNBUFFERED": "1"}
    # The checkout goes first: it is what is being measured, installed or not.
    paths = [Path(__file__).resolve().parents[1], row["system"] in PEER_MODULES and options.peers]
    environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in [*paths, os.getenv("PYTHONPATH")] if path)
    log = (options.logs or scratch) / f"{label}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    ours, theirs = multiprocessing.Pipe()
    with theirs, log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("step_row.py")), str(theirs.fileno())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
    running = Running(row, process, ours, log, time.monotonic())
    try:
        ours.send(
            row
            | {"steps": 0 if is_untimed(row, options) else options.steps, "trainer": options.mode == "trainer"}
            | {"lock": scratch / "eager.lock" if options.untimed_eager and row["system"] == "eager" else None}
            | {"profile": options.profile, "tokenizer": options.tokenizer}
            | {"probe": probe_path(scratch, row["workload"], row["system"])}
        )
        yield running
    finally:
        stop(running)
        ours.close()


def stop(running: Running) -> None:
    """Ends the row's process with its compile workers, and so frees its share of the GPU."""
    if running.process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(running.process.pid, signal.SIGKILL)
        running.process.wait()


def receive(running: Running, seconds: float) -> None:
    try:
        if running.connection.poll(max(seconds, 0)):
            running.row.update(running.connection.recv())
            return
        running.row["error"] = "it ran out of time; raise --timeout"
    except (EOFError, ConnectionError):
        # A dying interpreter may close the connection before it has printed why.
        with contextlib.suppress(subprocess.TimeoutExpired):
            running.process.wait(10)
        running.row["error"] = f"its process ended with status {running.process.returncode}"
    stop(running)
    print(*running.log.read_text(errors="replace").splitlines()[-25:], sep="\n", file=sys.stderr)


def check(row: Row, mode: str, scratch: Path) -> None:
    if row["system"] in ("floor", "fp32"):
        return
    basis = "fp32" if mode == "accuracy" else "eager"
    if not probe_path(scratch, row["workload"], basis).exists():
        row["error"] = f"the {basis} row failed, so there is nothing to check against"
        return
    reference, *again = torch.load(probe_path(scratch, row["workload"], basis))
    found = distance(torch.load(probe_path(scratch, row["workload"], row["system"]))[0], reference)
    row[f"from_{basis}"] = asdict(found)
    noise = distance(again[0], reference) if again else None
    if row["system"] == "distfuse" and "fp8" in find_workload(row["workload"]).variants:
        noise = FP8_NOISE
    if basis == "eager" and (problem := objection(found, noise)):
        row["disagreement"] = problem


def failed(row: Row) -> bool:
    return "error" in row or "disagreement" in row


def describe(row: Row, earlier: list[Row]) -> str:
    others = {other["system"]: other for other in earlier if other["workload"] == row["workload"]}
    eager = others.get("eager", {})
    parts = []
    if "step_ms" in row:
        parts.append(f"{row['step_ms']:.2f} ms")
        if "step_ms" in eager and row["system"] != "floor":
            parts.append(f"{eager['step_ms'] / row['step_ms']:.2f}x eager's speed")
        if "step_ms" in others.get("floor", {}):
            parts.append(f"{row['step_ms'] / others['floor']['step_ms']:.2f}x the floor")
    if "kernels_ms" in row:
        parts.append(f"its kernels {row['kernels_ms']:.2f} ms in {sum(k['launches'] for k in row['kernels'])} launches")
    if "reserved_gib" in row:
        parts.append(f"{row['allocated_gib']:.1f} GiB allocated, {row['reserved_gib']:.1f} reserved")
    if "first_step_s" in row:
        parts.append(f"first step {row['first_step_s']:.1f} s ({row['cache']}), loss {row['first_loss']:.4f}")
    if "from_eager" in row and row["system"] != "eager":
        parts.append(f"gradients {row['from_eager']['overall']:.2%} off eager's")
    if "from_fp32" in row:
        parts.append(f"gradients {row['from_fp32']['overall']:.2%} off fp32's")
        if "from_fp32" in eager:
            parts.append(f"{row['from_fp32']['overall'] / eager['from_fp32']['overall']:.2f}x as far as eager's")
    if "trainer_tokens_per_s" in row:
        parts.append(f"Trainer keeps {row['trainer_tokens_per_s'] / row['tokens_per_s']:.1%} of the tokens per second")
    if "fusions" in row:
        parts.append(f"{row['fusions']} fusions, {len(row['fallbacks'])} fallbacks")
    if row.get("graphs_captured_while_timed"):
        parts.append(f"{row['graphs_captured_while_timed']} graphs captured while timed")
    parts += [f"FAILED: {row[key]}" for key in ("disagreement", "error") if key in row]
    lines = [f"{row['workload']:<20} {row['system']:<16} {'; '.join(parts)}"]
    lines += [f"  {k['ms']:8.2f} ms {k['launches']:5} {k['name'][:120]}" for k in row.get("kernels", [])[:15]]
    return "\n".join(lines)


def run_wave(rows: list[Row], options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        wave = [stack.enter_context(start(row, options, scratch)) for row in rows]
        for running in wave:
            receive(running, running.started + options.timeout - time.monotonic())
        for running in wave:
            row = running.row
            row["warmed_up_alone"] = len(wave) == 1
            if not failed(row):
                check(row, options.mode, scratch)
            if not is_untimed(row, options) and "error" not in row and (options.time_anyway or not failed(row)):
                with contextlib.suppress(ConnectionError):  # A row that died meanwhile is reported just below.
                    running.connection.send("your turn")
                receive(running, options.timeout)
                if not math.isfinite(row.get("last_loss", 0)):
                    row["error"] = "its loss was no longer finite after the timed steps"
            stop(running)
            yield row


def benchmark(options: argparse.Namespace) -> int:
    rows = list_rows(options.mode, options.workloads, options.peers)
    if options.mode == "accuracy" and any(row["workload"].endswith("+dropout") for row in rows):
        raise BenchmarkError("Dropout's masks differ between systems, and would drown rounding. Leave +dropout out.")
    done: list[Row] = []
    with tempfile.TemporaryDirectory() as scratch:
        for first in range(0, len(rows), options.jobs):
            for row in run_wave(rows[first : first + options.jobs], options, Path(scratch)):
                print(describe(row, done), flush=True)
                done.append(row)
                if options.json:
                    write_report(options.json, make_report("step", default_device(), mode=options.mode, rows=done))
    return int(any(failed(row) for row in done))


def main() -> None:
    options = parse_arguments()
    # Unwinding ends the rows' processes, which a plain termination would leave on the GPU.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        if options.mode not in ("chart", "table"):
            sys.exit(benchmark(options))
        reports = [read_report(path, "step") for path in options.reports]
        if options.mode == "table":
            print(make_table(reports))
        else:
            svg = (draw_budgets if options.by_memory else draw_chart)(reports, options.only)
            options.svg.parent.mkdir(parents=True, exist_ok=True)
            options.svg.write_text(svg, encoding="utf-8")
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
