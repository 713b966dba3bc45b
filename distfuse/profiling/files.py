"""One rank's profile, and its file. Times are microseconds since the recording began, and totals are over all steps."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

FORMAT, VERSION = "distfuse-profile", 1
KINDS = ("fusion", "library", "collective", "launcher", "outside", "unattributed", "idle")
HOST, DEVICE, NETWORK = range(3)  # The tracks of a timeline.
SAME_RUN_NS = 120 * 10**9  # Further apart than hosts' clocks are likely to be.


class ProfileError(ValueError):
    """The message names the cause and the cure."""


@dataclass(frozen=True)
class Subject:
    """What a row is about. `key` is equal wherever the same work is done: on other ranks, and in other runs."""

    key: str
    kind: str
    name: str
    region: str = ""
    direction: str = ""
    module: str = ""
    source: str = ""
    ir: str = ""
    code: str = ""
    dtype: str = ""  # Of its matrix products, if it has any.
    function: str = ""  # That most of a fusion comes from. A file need not have it.
    registers: int | None = None
    spills: int | None = None


@dataclass(frozen=True)
class Row:
    subject: Subject
    calls: int
    host_us: float
    device_us: float
    bytes: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Compiled:
    region: str
    why: str
    cached: bool
    eager: bool
    while_recording: bool
    seconds: dict[str, float]


@dataclass(frozen=True)
class RankProfile:
    """A span is (row, track, start, duration), and a collective (row, group, start, duration)."""

    rows: list[Row]
    spans: list[tuple[int, int, float, float]]
    collectives: list[tuple[int, str, float, float]]
    step_ends: list[float]
    on_gpu: bool
    began_ns: int = 0
    rank: int = 0
    ranks: int = 1
    job: str = ""
    host: str = ""
    device: str = ""
    bandwidth: float = 0  # Bytes a second, or 0 if it could not be measured.
    matrix_rates: dict[str, float] = field(default_factory=dict)
    peak_memory: int = 0
    compilations: list[Compiled] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tokens_given: int = 0  # To compiled models, padding included. A file need not have these three.
    tokens_computed: int = 0
    expert_rows: int = 0  # That ep sent to this rank's experts, in all layers.

    def time_us(self, row: Row) -> float:
        return row.device_us if self.on_gpu else row.host_us

    def per_step_ms(self, microseconds: float) -> float:
        return microseconds / len(self.step_ends) / 1e3


@dataclass(frozen=True)
class Run:
    """The readable profiles of a job, by rank. `problems` name the others."""

    profiles: list[RankProfile]
    problems: list[str]


def write(directory: Path, profile: RankProfile) -> None:
    path = directory / f"rank-{profile.rank}.json"
    unfinished = path.with_suffix(f".{os.getpid()}.unfinished")
    unfinished.write_text(json.dumps({"format": FORMAT, "version": VERSION, **vars(profile)}, default=vars))
    unfinished.replace(path)


def read(directory: Path) -> Run:
    if not directory.is_dir():
        raise ProfileError(
            f"{directory} is no directory. Name the one that DISTFUSE_PROFILE or distfuse.profile wrote."
        )
    paths = [path for path in directory.glob("rank-*.json") if re.fullmatch(r"rank-(0|[1-9]\d*)", path.stem)]
    if not paths:
        raise ProfileError(f"{directory} holds no rank-N.json. Record there with DISTFUSE_PROFILE or distfuse.profile.")
    numbered = dict(sorted((int(path.stem[5:]), path) for path in paths))
    profiles, problems, subjects = [], [], dict[Subject, Subject]()
    for rank, path in numbered.items():
        try:
            profiles.append(_parse(json.loads(path.read_bytes()), rank, subjects))
        except (ProfileError, OSError) as error:
            problems.append(f"{path.name} is left out: {error}")
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            problems.append(f"{path.name} is left out: it is cut off or damaged.")
    if not profiles:
        raise ProfileError(f"No file in {directory} can be read, so record again. {problems[0]}")
    newest = max(profiles, key=lambda profile: profile.began_ns)
    if stale := {profile.rank for profile in profiles if not _same_run(profile, newest)}:
        problems.append(f"The file of {name_ranks(sorted(stale))} is left out: it is from an earlier run.")
    if missing := [rank for rank in range(newest.ranks) if rank not in numbered]:
        problems.append(f"The file of {name_ranks(missing)} is missing: gather all hosts' files in one directory.")
    return Run([profile for profile in profiles if profile.rank not in stale], problems)


def name_ranks(ranks: list[int]) -> str:
    """Sorted ranks, as in "ranks 0, 4-7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return f"rank{'s' * (len(ranks) > 1)} " + ", ".join(f"{a}-{b}" if b > a else str(a) for a, b in runs)


def _same_run(profile: RankProfile, newest: RankProfile) -> bool:
    gap = newest.began_ns - profile.began_ns - 1e3 * profile.step_ends[-1]
    return (profile.job, profile.ranks) == (newest.job, newest.ranks) and gap < SAME_RUN_NS


def _parse(data: dict[str, Any], rank: int, subjects: dict[Subject, Subject]) -> RankProfile:
    """Ranks share equal `subjects`, whose texts would otherwise fill the memory."""
    if (data.pop("format", None), data.pop("version", None)) != (FORMAT, VERSION):
        raise ProfileError(f"it is no profile of version {VERSION}. Report with the distfuse that recorded it.")
    found = RankProfile(**data)
    if found.rank != rank:
        raise ProfileError(f"it holds rank {found.rank}. Give it back its name.")
    rows = []
    for row in data["rows"]:
        subject = Subject(**row["subject"])
        rows.append(Row(**row | {"subject": subjects.setdefault(subject, subject)}))
    found = replace(found, rows=rows, compilations=[Compiled(**entry) for entry in data["compilations"]])
    if not _is_sound(found):
        raise ValueError
    return found


def _is_sound(found: RankProfile) -> bool:
    """May also raise, on a value of the wrong type."""
    numbers = [found.began_ns, found.bandwidth, found.peak_memory, *found.step_ends, *found.matrix_rates.values()]
    numbers += [found.tokens_given, found.tokens_computed, found.expert_rows]
    texts = [found.job, found.host, found.device, *found.notes]
    for row in found.rows:
        *words, registers, spills = vars(row.subject).values()
        texts += words
        numbers += [row.calls, row.host_us, row.device_us, row.bytes, row.flops, registers or 0, spills or 0]
    for entry in found.compilations:
        texts += [entry.region, entry.why]
        numbers += entry.seconds.values()
    texts += [group for _, group, _, _ in found.collectives]
    timed = [*found.spans, *found.collectives]
    return (
        math.isfinite(sum(numbers) + sum(start + duration for _, _, start, duration in timed))
        and all(isinstance(text, str) for text in texts)
        and all(row.subject.kind in KINDS for row in found.rows)
        and all(type(entry[0]) is int and 0 <= entry[0] < len(found.rows) for entry in timed)
        and {span[1] for span in found.spans} <= {HOST, DEVICE, NETWORK}
        and found.rank in range(min(found.ranks, 2**24))
        and found.step_ends[-1] > 0
    )
