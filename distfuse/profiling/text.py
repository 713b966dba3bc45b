"""The report for a terminal."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from distfuse.profiling.findings import title
from distfuse.profiling.summary import Summary

MOST_RANKS = 8


def headline(summary: Summary) -> str:
    ranks = summary["ranks"]
    step = statistics.median(rank["step_ms"] for rank in ranks)
    devices = ", ".join(dict.fromkeys(rank["device"] for rank in ranks))
    given, computed = (statistics.mean(rank[name] for rank in ranks) for name in ("tokens_given", "tokens_computed"))
    tokens = f", in which a rank gets {given:,.0f} tokens and computes {computed:,.0f}" * bool(given)
    return f"{_count(len(ranks), 'rank')} on {devices}, {_count(ranks[0]['steps'], 'step')} of {step:.2f} ms{tokens}"


def compiling(summary: Summary) -> list[str]:
    """Of the rank that took longest, with the recompiles of all."""
    rank = max(summary["ranks"], key=lambda rank: sum(rank["compile_seconds"].values()))
    stages = "".join(f", {stage} {seconds:.1f} s" for stage, seconds in rank["compile_seconds"].items())
    again = dict.fromkeys((x["region"], x["why"]) for rank in summary["ranks"] for x in rank["recompiles"])
    return [
        f"Rank {rank['rank']}: {_count(rank['graphs'], 'graph')}, {rank['cache_hits']} from the cache{stages}",
        *(f"{region} was recompiled because {why}" for region, why in again),
    ]


def render(summary: Summary, most_rows: int) -> str:
    sections = {
        "Problems": summary["problems"],
        "Findings": summary["findings"],
        "Changes, in ms a step": _changes(summary["against"], most_rows) if "against" in summary else [],
        "Rows, a step, as the median of the ranks": _rows(summary["rows"], most_rows),
        "Ranks, in ms a step": _ranks(summary),
        "Compiling": compiling(summary),
    }
    lines = [headline(summary)]
    for heading, body in sections.items():
        lines += ["", heading, *(f"  {line}" for line in body)] if body else []
    # Names come from the user's program, and must not steer the terminal.
    return "\n".join("".join(x if x.isprintable() else ascii(x)[1:-1] for x in line) for line in lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _number(value: float | None, form: str = ".2f", unit: float = 1) -> str:
    return "" if value is None else format(value / unit, form)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Numbers, and then a text. Empty columns are left out."""
    columns = [column for column in zip(heads, *rows) if any(column[1:])]
    cells = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns[:-1]]
    return ["  ".join(line) for line in zip(*cells, *columns[-1:])]


def _what(row: dict[str, Any]) -> str:
    place = PurePath(row["source"].partition(": ")[0]).name
    return f"{row['kind']}: {title(row)} {place}".rstrip()


def _rows(rows: list[dict[str, Any]], most: int) -> list[str]:
    heads = ("calls", "ms", "host ms", "wait ms", "MB", "GFLOP", "of limit", "to win", "regs", "spills", "what")
    lines = [
        (
            _number(row["calls"] or None, ".4g"),
            _number(row["time_ms"], ".3f"),
            _number(None if row["device_ms"] is None else row["host_ms"], ".3f"),
            _number(row["wait_ms"], ".3f"),
            _number(row["bytes"], ".1f", 1e6),
            _number(row["flops"] or None, ".2f", 1e9),
            _number(row["share"], ".0%"),
            _number(row["to_win_ms"], ".3f"),
            _number(row["registers"], ".0f"),
            _number(row["spills"], ".0f"),
            _what(row),
        )
        for row in rows[:most]
    ]
    if rest := rows[most:]:
        total = sum(row["time_ms"] for row in rest)
        lines.append(("", f"{total:.3f}", *[""] * 8, f"{_count(len(rest), 'more row')}: see --rows"))  # type: ignore[arg-type]
    return _table(heads, lines)


def _ranks(summary: Summary) -> list[str]:
    """Where there are many, those that wait least."""
    ranks = summary["ranks"]
    shown = ranks if len(ranks) <= MOST_RANKS else sorted(ranks, key=lambda x: x["waiting_ms"] or 0)[:MOST_RANKS]
    totals = {name: sum(rank[name] for rank in ranks) * (len(ranks) > 1) for name in ("tokens_computed", "expert_rows")}
    lines = [
        (
            str(rank["rank"]),
            *(_number(rank[name]) for name in ("step_ms", "waiting_ms", "idle_ms", "outside_ms")),
            *(_number(rank[name] / total if total else None, ".0%") for name, total in totals.items()),
            _number(rank["peak_memory"], unit=2**30),
            _number(rank["bandwidth"], ".0f", 1e9),
            _number(max(rank["matrix_rates"].values(), default=None), ".3g", 1e12),
            rank["host"] or "?",
        )
        for rank in shown
    ]
    heads: tuple[str, ...] = ("rank", "step", "waiting", "idle", "outside", "of tokens", "of expert load", "peak GiB")
    heads += ("limit GB/s", "limit TFLOP/s", "host")
    return _table(heads, lines) + [f"and {len(ranks) - len(shown)} that wait longer"] * (len(shown) < len(ranks))


def _changes(against: dict[str, Any], most: int) -> list[str]:
    lines = [
        (_number(x["before_ms"], ".3f") or "new", _number(x["after_ms"], ".3f") or "gone", f"{x['change_ms']:+.3f}", y)
        for x, y in [
            (against | {"change_ms": against["after_ms"] - against["before_ms"]}, "the whole step"),
            *((row, _what(row)) for row in against["rows"][:most]),
        ]
    ]
    problems = [f"In the other run: {problem}" for problem in against["problems"]]
    return problems + _table(("before", "after", "change", "what"), lines)
