"""A run in numbers, per step. This is what `distfuse report --json` prints, and what the table and the page show."""

from __future__ import annotations

import statistics
from collections import Counter
from typing import Any

from distfuse.profiling.files import RankProfile, Row, Run
from distfuse.profiling.findings import find
from distfuse.profiling.ranks import Together

FORMAT, VERSION = "distfuse-report", 1
MEASURES = (
    "calls",
    "time_ms",
    "device_ms",
    "host_ms",
    "bytes",
    "flops",
    "share",
    "to_win_ms",
    "wait_ms",
    "transfer_ms",
)

Summary = dict[str, Any]


def summarize(run: Run, together: Together) -> Summary:
    """A row has each measure's median over the ranks that ran it, and under `by_rank` each rank's own, or None."""
    rows: dict[str, dict[str, Any]] = {}
    for position, profile in enumerate(run.profiles):
        for number, row in enumerate(profile.rows):
            if (key := row.subject.key) not in rows:
                rows[key] = vars(row.subject) | {"by_rank": {name: [None] * len(run.profiles) for name in MEASURES}}
            wait = together.waits[profile.rank].get(number)
            for name, value in _measure(profile, row, wait).items():
                rows[key]["by_rank"][name][position] = value
    for found in rows.values():
        found |= {name: _median(values) for name, values in found["by_rank"].items()}
    summary = {
        "format": FORMAT,
        "version": VERSION,
        "problems": [*run.problems, *together.problems, *dict.fromkeys(x for p in run.profiles for x in p.notes)],
        "ranks": [_rank(profile, together) for profile in run.profiles],
        "rows": sorted(rows.values(), key=lambda row: -row["time_ms"]),
    }
    return summary | find(summary)


def compare(summary: Summary, other: Summary) -> dict[str, Any]:
    """What changed from `other` to `summary`, the largest change first. A time is None where a run lacks the row."""
    before, after = ({row["key"]: row for row in run["rows"]} for run in (other, summary))
    rows: list[dict[str, Any]] = []
    for key, row in (before | after).items():
        old, new = (run[key]["time_ms"] if key in run else None for run in (before, after))
        names = {x: row[x] for x in ("key", "kind", "name", "region", "direction", "module", "function", "source")}
        rows.append(names | {"before_ms": old, "after_ms": new, "change_ms": (new or 0) - (old or 0)})
    steps = [_median([rank["step_ms"] for rank in run["ranks"]]) for run in (other, summary)]
    rows.sort(key=lambda row: -abs(row["change_ms"]))
    return {"before_ms": steps[0], "after_ms": steps[1], "problems": other["problems"], "rows": rows}


def _median(values: list[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.median(present) if present else None


def _measure(profile: RankProfile, row: Row, wait_us: float | None) -> dict[str, float]:
    steps, spent = len(profile.step_ends), profile.time_us(row)
    found = {"calls": row.calls / steps, "time_ms": profile.per_step_ms(spent)}
    found["host_ms"] = profile.per_step_ms(row.host_us)
    if profile.on_gpu:
        found["device_ms"] = profile.per_step_ms(row.device_us)
    if row.bytes or row.flops:
        found |= {"bytes": row.bytes / steps, "flops": row.flops / steps}
    if wait_us is not None:
        found |= {"wait_ms": profile.per_step_ms(wait_us), "transfer_ms": profile.per_step_ms(max(spent - wait_us, 0))}
    if row.subject.kind in ("fusion", "library") and row.bytes and spent and profile.bandwidth:
        rate = profile.matrix_rates.get(row.subject.dtype)
        least = 1e6 * max(row.bytes / profile.bandwidth, row.flops / rate if rate else 0)
        found |= {"share": least / spent, "to_win_ms": profile.per_step_ms(max(spent - least, 0))}
    return found


def _rank(profile: RankProfile, together: Together) -> dict[str, Any]:
    def total(kind: str) -> float:
        return profile.per_step_ms(sum(profile.time_us(row) for row in profile.rows if row.subject.kind == kind))

    stages: dict[str, float] = {}
    for compilation in profile.compilations:
        stages |= {stage: stages.get(stage, 0) + seconds for stage, seconds in compilation.seconds.items()}
    reasons = Counter((x.region, x.why) for x in profile.compilations if x.why)
    waiting = together.waiting.get(profile.rank)
    return {
        **{name: getattr(profile, name) for name in ("rank", "host", "device", "on_gpu", "bandwidth", "matrix_rates")},
        "began_ms": together.offsets[profile.rank] / 1e3,
        "steps": len(profile.step_ends),
        "step_ms": profile.per_step_ms(profile.step_ends[-1]),
        "idle_ms": total("idle"),
        "outside_ms": total("outside"),
        "unattributed_ms": total("unattributed"),
        "waiting_ms": None if waiting is None else profile.per_step_ms(waiting),
        "peak_memory": profile.peak_memory,
        "tokens_given": profile.tokens_given / len(profile.step_ends),
        "tokens_computed": profile.tokens_computed / len(profile.step_ends),
        "expert_rows": profile.expert_rows / len(profile.step_ends),
        "graphs": len(profile.compilations),
        "cache_hits": sum(x.cached for x in profile.compilations),
        "compile_seconds": stages,
        "compiled_while_recording": sum(x.while_recording for x in profile.compilations),
        "recompiles": [{"region": region, "why": why, "count": count} for (region, why), count in reasons.items()],
        "eager_regions": list(dict.fromkeys(x.region for x in profile.compilations if x.eager)),
    }
