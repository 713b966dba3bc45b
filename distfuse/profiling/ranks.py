"""What only the ranks together can tell: one clock, and who waited for whom.

The last rank to reach a collective waits for nobody, so the shortest time that any member spent in it is the
transfer. The rest of each member's time is waiting. This needs no common clock.
"""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distfuse.profiling.attribution import covered
from distfuse.profiling.files import RankProfile


class Part(NamedTuple):
    """One rank's part in one collective."""

    rank: int
    row: int
    start: float
    duration: float


@dataclass(frozen=True)
class Together:
    """By rank, in microseconds. `offsets` say when each began to record, after the first one did.

    `waiting` counts overlapping waits once, and leaves out a rank's head start on the last one to begin.
    """

    offsets: dict[int, float]
    waits: dict[int, dict[int, float]]  # By row.
    waiting: dict[int, float]  # Only of the ranks that met others in a collective.
    problems: list[str]


def line_up(profiles: Sequence[RankProfile]) -> Together:
    meetings, problems = _meetings(profiles)
    offsets = _offsets(profiles, meetings)
    all_recording = max(offsets.values())
    waits: dict[int, dict[int, float]] = {profile.rank: defaultdict(float) for profile in profiles}
    intervals = defaultdict(list)
    for parts in meetings:
        transfer = min(part.duration for part in parts)
        for part in parts:
            waits[part.rank][part.row] += part.duration - transfer
            intervals[part.rank].append((part.start, part.duration - transfer))
    waiting = {rank: covered(found, min(found)[0] + all_recording - offsets[rank]) for rank, found in intervals.items()}
    return Together(offsets, waits, waiting, problems)


def _meetings(profiles: Sequence[RankProfile]) -> tuple[list[Sequence[Part]], list[str]]:
    """The members of a group run its collectives in one order."""
    groups: dict[str, dict[int, list[Part]]] = defaultdict(lambda: defaultdict(list))
    for profile in profiles:
        for row, group, start, duration in profile.collectives:
            groups[group][profile.rank].append(Part(profile.rank, row, start, duration))
    meetings: list[Sequence[Part]] = []
    problems = []
    for group, members in groups.items():
        usual = Counter(map(len, members.values())).most_common(1)[0][0]
        alike = [parts for parts in members.values() if len(parts) == usual]
        if odd := [rank for rank, parts in members.items() if len(parts) != usual]:
            problems.append(
                f"Rank {odd[0]} recorded {len(members[odd[0]])} collectives of group {group}, and another {usual}, so "
                "its waits there are unknown. Record the same steps on all ranks."
            )
        if len(alike) > 1:
            meetings += zip(*alike)
    return meetings, problems


def _offsets(profiles: Sequence[RankProfile], meetings: Sequence[Sequence[Part]]) -> dict[int, float]:
    """Ranks of one host share its clock. Hosts are set against each other by the ends of their common collectives."""
    first = min(profile.began_ns for profile in profiles)
    began = {profile.rank: (profile.began_ns - first) / 1e3 for profile in profiles}
    hosts = {profile.rank: profile.host for profile in profiles}
    gaps: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for parts in meetings:
        (anchor, end), *others = {hosts[x.rank]: began[x.rank] + x.start + x.duration for x in parts}.items()
        for host, own_end in others:
            gaps[anchor][host].append(own_end - end)
            gaps[host][anchor].append(end - own_end)
    ahead: dict[str, float] = {}
    for root in hosts.values():
        pending = [] if root in ahead else [root]
        ahead.setdefault(root, 0)
        for known in pending:
            for host in gaps[known].keys() - ahead.keys():
                ahead[host] = ahead[known] + statistics.median(gaps[known][host])
                pending.append(host)
    offsets = {rank: start - ahead[hosts[rank]] for rank, start in began.items()}
    earliest = min(offsets.values())
    return {rank: offset - earliest for rank, offset in offsets.items()}
