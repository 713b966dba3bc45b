"""What a reader should know first: the slow rank, whether the host is the limit, and where time is to be won."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from distfuse.profiling.files import name_ranks

NOTABLE = 0.05  # Of a step.
HOST_BOUND = 0.15
MOST_SLOW_RANKS, MOST_PLACES, MOST_GAINS = 3, 3, 5

Table = Mapping[str, Any]


def find(summary: Table) -> dict[str, Any]:
    step = statistics.median(rank["step_ms"] for rank in summary["ranks"])
    slow = _slow_ranks(summary, step)
    findings = [*_about_ranks(summary, slow, step), *_about_the_step(summary, step), *_gains(summary, step)]
    return {"slow_ranks": slow, "findings": findings}


def title(row: Table) -> str:
    place = ", ".join(filter(None, (row["direction"], ".".join(filter(None, (row["region"], row["module"]))))))
    name = " / ".join(filter(None, (row["function"], row["name"])))
    return f"{name} ({place})" if place else name


def _slow_ranks(summary: Table, step: float) -> list[dict[str, Any]]:
    """Those that wait much less than most. A rank that only passes a delay on has itself waited for it, elsewhere."""
    waiting = {n: rank["waiting_ms"] for n, rank in enumerate(summary["ranks"]) if rank["waiting_ms"] is not None}
    if len(waiting) < 2:
        return []
    usual = sorted(waiting.values())[3 * len(waiting) // 4]
    least = max(NOTABLE * step, (usual - min(waiting.values())) / 2)
    slow = sorted((n for n in waiting if usual - waiting[n] >= least), key=waiting.__getitem__)
    others = sorted(waiting.keys() - set(slow))
    rows = [row for row in summary["rows"] if row["kind"] != "collective"]
    typical = [statistics.median(row["by_rank"]["time_ms"][n] or 0 for n in others) for row in rows]
    found = []
    for n in slow:
        delay = usual - waiting[n]
        losses = [((row["by_rank"]["time_ms"][n] or 0) - time, row) for row, time in zip(rows, typical)]
        losses = sorted(losses, key=lambda loss: -loss[0])[:MOST_PLACES]
        places = [{"key": row["key"], "title": title(row), "ms": ms} for ms, row in losses if ms >= delay / 10]
        rank = summary["ranks"][n]
        found.append({"rank": rank["rank"], "host": rank["host"], "delay_ms": delay, "loses_in": places})
    return found


def _about_ranks(summary: Table, slow: list[dict[str, Any]], step: float) -> Iterator[str]:
    for rank in slow[:MOST_SLOW_RANKS]:
        places = "; ".join(f"{place['ms']:.2f} ms in {place['title']}" for place in rank["loses_in"])
        yield (
            f"Rank {rank['rank']} on {rank['host']} holds the others up by {_part(rank['delay_ms'], step)}. "
            + (f"It loses {places}." if places else "It loses a little in many rows.")
        )
    if rest := sorted(rank["rank"] for rank in slow[MOST_SLOW_RANKS:]):
        yield f"Also slow: {name_ranks(rest)}."
    waits = [rank["waiting_ms"] for rank in summary["ranks"] if rank["waiting_ms"] is not None]
    if waits and not slow:
        typical = _part(statistics.median(waits), step)
        yield f"No recorded rank holds the others up by {NOTABLE:.0%} of a step. A typical one waits {typical}."
    elif len(summary["ranks"]) > 1 and not waits:
        yield "The ranks share no recorded collective, so no rank can be named as the slow one."
    apart = max(rank["began_ms"] for rank in summary["ranks"])
    if waits and apart >= NOTABLE * step * summary["ranks"][0]["steps"]:
        yield f"The ranks began to record {apart:.0f} ms apart. No rank is blamed for that, but it inflates the step."


def _about_the_step(summary: Table, step: float) -> Iterator[str]:
    ranks = summary["ranks"]

    def typical(name: str) -> float:
        return statistics.median(rank[name] for rank in ranks)

    if compiling := [rank["rank"] for rank in ranks if rank["compiled_while_recording"]]:
        yield f"Compiling fell into the recording on {name_ranks(compiling)}, and inflates it. Record later steps."
    if not all(rank["on_gpu"] for rank in ranks):
        yield "No GPU was at work: times are the host's."
    elif typical("idle_ms") >= HOST_BOUND * step:
        yield f"The host is the limit, while recording: the device is idle for {_part(typical('idle_ms'), step)}."
    else:
        yield f"The host is not the limit: the device is idle for {_part(typical('idle_ms'), step)}."
    if not any(row["kind"] == "launcher" for row in summary["rows"]):
        yield "Nothing that distfuse compiled ran in the recording."
    elif typical("outside_ms") >= NOTABLE * step:
        most = next(row for row in summary["rows"] if row["kind"] == "outside")
        yield f"Ops outside distfuse take {_part(typical('outside_ms'), step)}, most of all {title(most)}."
    if eager := dict.fromkeys(region for rank in ranks for region in rank["eager_regions"]):
        yield f"Run eagerly: {', '.join(eager)}. distfuse.explain says why."
    if typical("unattributed_ms") >= step / 100:
        yield f"Device time that belongs to no known row: {_part(typical('unattributed_ms'), step)}."


def _gains(summary: Table, step: float) -> Iterator[str]:
    rows = sorted((row for row in summary["rows"] if row["to_win_ms"]), key=lambda row: -row["to_win_ms"])
    for row in rows[:MOST_GAINS]:
        spills = f" It uses {row['spills']} bytes of stack." if row["spills"] else ""
        gain = _part(row["to_win_ms"], step)
        yield f"Up to {gain} to win in {title(row)}, at {row['share']:.0%} of its limit.{spills}"


def _part(milliseconds: float, step: float) -> str:
    return f"{milliseconds:.2f} ms a step ({milliseconds / step:.0%})"
