"""All ranks on one clock, in the Chrome trace format that ui.perfetto.dev opens."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distfuse.profiling.files import DEVICE, HOST, NETWORK, RankProfile, Run
from distfuse.profiling.ranks import Together

TRACKS = {HOST: "host", DEVICE: "device", NETWORK: "collectives"}
ROUNDING = 0.01  # Microseconds.


def write_trace(path: Path, run: Run, together: Together) -> None:
    """Rank by rank, since all of a large job's events do not fit in memory twice."""
    with path.open("w") as file:
        file.write('{"otherData": {"format": "distfuse-trace", "version": 1}, "traceEvents": [\n')
        for position, profile in enumerate(run.profiles):
            events = list(_events(profile, together.offsets[profile.rank]))
            file.write(",\n" * bool(position) + json.dumps(events)[1:-1])
        file.write("]}\n")


def _events(profile: RankProfile, offset: float) -> Iterator[dict[str, Any]]:
    def about(name: str, tid: int = 0, /, **args: Any) -> dict[str, Any]:
        return {"ph": "M", "name": name, "pid": profile.rank + 1, "tid": tid, "args": args}

    def span(name: str, tid: int, start: float, duration: float, **rest: Any) -> dict[str, Any]:
        when = {"ts": round(offset + start, 3), "dur": duration}
        return {"ph": "X", "name": name, "pid": profile.rank + 1, "tid": tid, **when, **rest}

    yield about("process_name", name=f"rank {profile.rank} on {profile.host}")
    yield about("process_sort_index", sort_index=profile.rank)
    yield about("thread_name", 1, name="steps")
    for number, (start, end) in enumerate(zip([0, *profile.step_ends], profile.step_ends), 1):
        yield span(f"step {number}", 1, start, end - start)
    # Perfetto drops spans that overlap without nesting, so those go on further lanes.
    lanes: dict[int, list[float]] = {}
    for row, track, start, duration in profile.spans:
        tid = 2 + track
        while not _fits(lanes.get(tid, []), start, start + duration):
            tid += len(TRACKS)
        if tid not in lanes:
            yield about("thread_name", tid, name=TRACKS[track])
        lanes.setdefault(tid, []).append(start + duration)
        subject = profile.rows[row].subject
        args = {"region": subject.region, "module": subject.module, "direction": subject.direction}
        name = " / ".join(filter(None, (subject.function, subject.name)))
        yield span(name, tid, start, duration, cat=subject.kind, args=args)


def _fits(open_ends: list[float], start: float, end: float) -> bool:
    """Drops the spans that have ended."""
    while open_ends and open_ends[-1] <= start + ROUNDING:
        open_ends.pop()
    return not open_ends or end <= open_ends[-1] + ROUNDING
