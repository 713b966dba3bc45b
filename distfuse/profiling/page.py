"""The report as one HTML file that needs no network. The data is JSON, and the script sets it as text only."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import string
from importlib import resources
from typing import Any

import numpy as np

from distfuse.profiling.files import DEVICE, HOST, NETWORK, RankProfile, Run
from distfuse.profiling.ranks import Together
from distfuse.profiling.summary import Summary
from distfuse.profiling.text import compiling, headline

SAMPLES = 1200  # Across a timeline: about one for each pixel.


def render_page(summary: Summary, run: Run, together: Together) -> str:
    template, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    rows = [row | {"by_rank": _shortened(row["by_rank"])} for row in summary["rows"]]
    data = summary | {"rows": rows, "headline": headline(summary), "compiling": compiling(summary)}
    data["timeline"] = _timeline(summary, run, together)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return string.Template(template).substitute(style=style, script=script, digest=digest, data=text)


def _shortened(by_rank: dict[str, list[float | None]]) -> dict[str, Any]:
    """A measure that all ranks agree on is left out: the row's median stands for it."""
    varying = {name: values for name, values in by_rank.items() if len(set(values)) > 1}
    return {name: [x and float(f"{x:.4g}") for x in values] for name, values in varying.items()}


def _timeline(summary: Summary, run: Run, together: Together) -> dict[str, Any]:
    """A step from the middle of the recording. For each rank and track, runs of [row or -1, samples]."""
    step = min(len(profile.step_ends) for profile in run.profiles) // 2
    bounds = [[together.offsets[p.rank] + x for x in [0, *p.step_ends][step : step + 2]] for p in run.profiles]
    start, end = min(low for low, _ in bounds), max(high for _, high in bounds)
    times = start + (np.arange(SAMPLES) + 0.5) * (end - start) / SAMPLES
    numbers = {row["key"]: number for number, row in enumerate(summary["rows"])}
    lanes = [_sample(profile, times - together.offsets[profile.rank], numbers) for profile in run.profiles]
    return {"step": step + 1, "ms": (end - start) / 1e3, "samples": SAMPLES, "ranks": lanes}


def _sample(profile: RankProfile, times: np.ndarray, numbers: dict[str, int]) -> list[list[int]]:
    tracks = {DEVICE if profile.on_gpu else HOST: np.full(SAMPLES, -1), NETWORK: np.full(SAMPLES, -1)}
    spans = [span for span in profile.spans if span[1] in tracks]
    firsts = np.searchsorted(times, [start for _, _, start, _ in spans])
    lasts = np.searchsorted(times, [start + duration for _, _, start, duration in spans])
    for n in np.flatnonzero(lasts > firsts):  # By their starts, so that inner spans cover outer ones.
        row, track, _, _ = spans[n]
        tracks[track][firsts[n] : lasts[n]] = numbers[profile.rows[row].subject.key]
    return [
        [x for row, same in itertools.groupby(samples.tolist()) for x in (row, len(list(same)))]
        for samples in tracks.values()
    ]
