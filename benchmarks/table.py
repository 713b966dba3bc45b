"""Step reports as a Markdown table: a line for each workload."""

from typing import Any

from harness import BenchmarkError

Rows = dict[str, dict[str, Any]]

COMPILE = "torch.compile"
SYSTEMS = {"floor": "floor", "eager": "eager", "liger": "Liger", "unsloth": "Unsloth", COMPILE: COMPILE}


def timed_rows(reports: list[dict[str, Any]]) -> tuple[str, dict[str, Rows]]:
    """The device, and each workload's rows by system. Hosts differ, so those come from its last report alone."""
    devices = sorted({report["hardware"]["device"] for report in reports})
    if len(devices) > 1:
        raise BenchmarkError(f"These reports are from {' and '.join(devices)}. Give those of one device at a time.")
    workloads: dict[str, Rows] = {}
    for report in reports:
        found: dict[str, Rows] = {}
        for row in report["rows"]:
            if "step_ms" in row and "error" not in row and "disagreement" not in row:
                found.setdefault(row["workload"], {})[row["system"]] = row
        workloads |= found
    if not workloads:
        raise BenchmarkError("No row of these reports was timed and agreed with eager. Give a report of `time`.")
    return devices[0], workloads


def _cells(rows: Rows) -> dict[str, float | None]:
    """torch.compile is the fastest of its set-ups."""
    set_ups = [row for system, row in rows.items() if system.startswith("inductor")]
    rows = rows | {COMPILE: min(set_ups, key=lambda row: row["step_ms"], default={})}
    ours = rows.get("distfuse", {})
    return {title: rows.get(system, {}).get("step_ms") for system, title in SYSTEMS.items()} | {
        "distfuse": ours.get("step_ms"),
        "its kernels": ours.get("kernels_ms"),
        "its GiB": ours.get("reserved_gib"),
        f"{COMPILE}'s GiB": rows[COMPILE].get("reserved_gib"),
    }


def make_table(reports: list[dict[str, Any]]) -> str:
    device, workloads = timed_rows(reports)
    cells = {workload: _cells(rows) for workload, rows in workloads.items()}
    titles = [title for title in _cells({}) if any(line[title] for line in cells.values())]
    lines = [f"| workload | {' | '.join(titles)} |", "|---" * (1 + len(titles)) + "|"]
    for workload, line in cells.items():
        figures = (f"{line[title]:.1f} " if line[title] else "" for title in titles)
        lines.append(f"| `{workload}` | {'| '.join(figures)}|")
    versions = reports[-1]["versions"]
    packages = ", ".join(f"{name} {versions[name]}" for name in ("torch", "triton", "transformers") if name in versions)
    return "\n".join([f"{device}, with {packages}. Times are in milliseconds, and memory is reserved.", "", *lines])
