"""The process that watches a job: it hears of every collective and every exit, and ends the job when one is wrong.

Rank 0 runs this file as a script. It is a process of its own so that it answers while rank 0 holds the GIL, and
outlives it. It imports the standard library alone, to start at once. Messages are lines of JSON.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import selectors
import socket
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

GREETING_BYTES = 1024


def name_ranks(ranks: Iterable[int]) -> str:
    ordered = sorted(ranks)
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"


@dataclass(frozen=True)
class Collective:
    """One that some of its group's ranks have entered, but not all."""

    op: str
    members: frozenset[int]
    since: float
    arrived: set[int]
    marks: dict[str, set[int]] = field(default_factory=dict)  # What the ranks' plans call it.


@dataclass
class Ledger:
    """What the ranks have done so far. Each method returns the reason to end the job, if there is one."""

    timeout: float
    groups: dict[str, frozenset[int]] = field(default_factory=dict)
    entered: dict[tuple[str, int], int] = field(default_factory=dict)
    open: dict[tuple[str, int], Collective] = field(default_factory=dict)
    ended: set[int] = field(default_factory=set)

    def enter(self, rank: int, group: str, op: str, now: float, mark: str = "") -> str | None:
        number = self.entered[group, rank] = self.entered.get((group, rank), 0) + 1
        collective = self.open.setdefault((group, number), Collective(op, self.groups[group], now, set()))
        if collective.op != op:
            return (
                f"ranks disagree on collective {number} among {name_ranks(collective.members)}: "
                f"{name_ranks(collective.arrived)} in {collective.op}, but rank {rank} in {op}. "
                "The ranks of a group must run the same collectives in the same order."
            )
        if mark:
            collective.marks.setdefault(mark, set()).add(rank)
        if len(collective.marks) > 1:
            sides = ", but ".join(f"{name_ranks(ranks)} at {text}" for text, ranks in collective.marks.items())
            return (
                f"the ranks' plans disagree on collective {number} among {name_ranks(collective.members)}, {op}: "
                f"{sides}. Every rank must reach it through the same statement, and in the same order."
            )
        collective.arrived.add(rank)
        if collective.arrived == collective.members:
            del self.open[group, number]
        return self._abandoned(collective)

    def end(self, rank: int) -> str | None:
        self.ended.add(rank)
        return next(filter(None, map(self._abandoned, self.open.values())), None)

    def overdue(self, now: float) -> str | None:
        if not any(now - collective.since > self.timeout for collective in self.open.values()):
            return None
        # Show the oldest of each group: ranks that wait for each other in different groups are both named.
        oldest = {group: collective for (group, _), collective in reversed(self.open.items())}
        waits = "; ".join(
            f"{name_ranks(c.members - c.arrived)} never arrived at {c.op}, entered by {name_ranks(c.arrived)}"
            for c in oldest.values()
        )
        return f"after {self.timeout:g} s, {waits}. If that is only slow, raise distfuse.init(timeout=...)."

    def _abandoned(self, collective: Collective) -> str | None:
        if gone := (collective.members - collective.arrived) & self.ended:
            return f"{name_ranks(gone)} ended without joining {name_ranks(collective.arrived)} in {collective.op}."
        return None


def hear(ledger: Ledger, rank: int, message: dict[str, Any]) -> str | None:
    match message:
        case {"group": group, "members": members}:
            ledger.groups[group] = frozenset(members)
        case {"group": group, "op": op, "mark": mark}:
            return ledger.enter(rank, group, op, time.monotonic(), mark)
        case {"ended": True}:
            return ledger.end(rank)
        case {"raised": error}:
            return f"rank {rank} raised {error}"
    return None


def greeted_rank(line: bytes, token: str) -> int | None:
    """The rank that a connection's first line names, if it knows the job's token."""
    word, _, rank = line.partition(b" ")
    return int(rank) if hmac.compare_digest(word, token.encode()) else None


def tell(connection: socket.socket, message: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):  # A rank that is gone shows as the end of its stream.
        connection.sendall(json.dumps(message).encode() + b"\n")


def serve(listener: socket.socket, size: int, timeout: float, token: str) -> None:
    ledger, verdict, start = Ledger(timeout), None, time.monotonic()
    ranks: dict[socket.socket, int] = {}
    unread: dict[socket.socket, bytes] = {}
    joined = 0
    selector = selectors.DefaultSelector()
    selector.register(listener, selectors.EVENT_READ)

    def judge(reason: str | None, culprit: int | None = None) -> None:
        nonlocal verdict
        if reason and not verdict:  # Only the first cause is news: the rest follow from it.
            verdict = reason
            speaker = min(ranks.values(), key=lambda rank: (rank in ledger.ended, rank), default=None)
            for connection, rank in ranks.items():
                tell(connection, {"verdict": verdict, "culprit": rank == culprit, "speak": rank == speaker})

    def read(connection: socket.socket) -> bool:
        nonlocal joined
        try:
            data = connection.recv(1 << 16)
        except OSError:
            return False
        if ranks.get(connection) in ledger.ended:  # All that can follow is the exit status, as one byte.
            if data and data[0] and len(ledger.ended) < size:
                judge(f"rank {ranks[connection]} exited with status {data[0]}.")
            return bool(data)
        *lines, unread[connection] = (unread[connection] + data).split(b"\n")
        for line in lines:
            if connection not in ranks:
                if (rank := greeted_rank(line, token)) is None:
                    return False
                ranks[connection], joined = rank, joined + 1
                if verdict:
                    tell(connection, {"verdict": verdict, "culprit": False, "speak": True})
                continue
            message = json.loads(line)
            judge(hear(ledger, ranks[connection], message), ranks[connection] if "raised" in message else None)
            if message.get("reply"):
                tell(connection, {})
        return bool(data) and (connection in ranks or len(unread[connection]) < GREETING_BYTES)

    checked = start
    while ranks or (joined < size and not verdict and time.monotonic() - start < timeout):
        for key, _ in selector.select(0.2):
            connection = key.fileobj
            assert isinstance(connection, socket.socket)
            if connection is listener:
                connection, _ = listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                unread[connection] = b""
                selector.register(connection, selectors.EVENT_READ)
            elif not read(connection):
                selector.unregister(connection)
                connection.close()
                del unread[connection]
                if (rank := ranks.pop(connection, None)) is not None and rank not in ledger.ended:
                    judge(f"rank {rank} was killed or crashed; the launcher reports its signal.")
        if (now := time.monotonic()) - checked > 0.2:
            checked = now
            judge(ledger.overdue(now))


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3]), input())
