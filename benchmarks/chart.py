"""Draws step reports as SVG: bars for each workload with its floor as a line, or times against memory."""

import math
from typing import Any
from xml.etree import ElementTree

from harness import BenchmarkError
from table import Rows, timed_rows
from workloads import find_workload

WIDTH, LEFT, LONGEST_BAR, PITCH = 800, 230, 400, 22
PLOT_LEFT, PLOT_WIDTH, PLOT_BOTTOM, PLOT_HEIGHT = 70, 600, 330, 270
INK, FAINT, OURS, THEIRS = "#1f2328", "#59636e", "#0969da", "#afb8c1"


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: object) -> None:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    ElementTree.SubElement(parent, tag, named).text = text


def _label(system: str) -> str:
    return f"torch.compile ({system.removeprefix('inductor-')})" if system.startswith("inductor-") else system


def _panel(svg: ElementTree.Element, workload: str, rows: dict[str, dict[str, Any]], top: int) -> int:
    scale = LONGEST_BAR / max(row["step_ms"] for row in rows.values())
    _add(svg, "text", workload, x=16, y=top, font_weight="bold", fill=INK)
    y = top + 8
    for row in sorted((row for system, row in rows.items() if system != "floor"), key=lambda row: row["step_ms"]):
        length, colour = round(row["step_ms"] * scale, 1), OURS if row["system"] == "distfuse" else THEIRS
        memory = f", {row['reserved_gib']:.1f} GiB" if "reserved_gib" in row else ""
        _add(svg, "text", _label(row["system"]), x=LEFT - 8, y=y + 13, text_anchor="end", fill=INK)
        _add(svg, "rect", x=LEFT, y=y, width=length, height=PITCH - 5, fill=colour)
        _add(svg, "text", f"{row['step_ms']:.1f} ms{memory}", x=LEFT + length + 6, y=y + 13, fill=INK)
        y += PITCH
    if floor := rows.get("floor"):
        x = round(LEFT + floor["step_ms"] * scale, 1)
        _add(svg, "line", x1=x, x2=x, y1=top + 3, y2=y, stroke=INK, stroke_dasharray="3 2")
        _add(svg, "text", f"floor, {floor['step_ms']:.1f} ms", x=x, y=top - 1, text_anchor="middle", fill=FAINT)
    return y + 26


def _chosen(reports: list[dict[str, Any]], only: list[str] | None) -> tuple[str, dict[str, Rows]]:
    device, workloads = timed_rows(reports)
    if missing := [workload for workload in only or () if workload not in workloads]:
        raise BenchmarkError(f"These reports have no time for {missing[0]}. Choose from {', '.join(workloads)}.")
    return device, {workload: workloads[workload] for workload in only or workloads}


def _titled(title: str) -> ElementTree.Element:
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    _add(svg, "title", title)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=16, y=26, font_size=15, fill=INK)
    return svg


def _finished(svg: ElementTree.Element, height: int) -> str:
    svg.attrib |= {"font-size": "13", "width": str(WIDTH), "height": str(height), "viewBox": f"0 0 {WIDTH} {height}"}
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"


def draw_chart(reports: list[dict[str, Any]], only: list[str] | None = None) -> str:
    device, panels = _chosen(reports, only)
    svg, y = _titled(f"One training step on {device}: time and memory reserved, less is better"), 58
    for workload, rows in panels.items():
        y = _panel(svg, workload, rows, y)
    return _finished(svg, y - 12)


def _ticks(least: float, most: float) -> list[float]:
    """Round numbers from below the one to above the other."""
    rough = (most - least or most) / 8
    step = next(x for k in (1, 2, 5, 10) if (x := k * 10 ** math.floor(math.log10(rough))) >= rough)
    return [n * step for n in range(max(math.ceil(least / step) - 1, 0), math.floor(most / step) + 2)]


def draw_budgets(reports: list[dict[str, Any]], only: list[str] | None = None) -> str:
    """A row of distfuse stands at its budget, and any other at the memory that it reserved."""
    device, workloads = _chosen(reports, only)
    budgets, others = [], []
    for name, rows in workloads.items():
        workload = find_workload(name)
        for system, row in rows.items():
            if system == "distfuse" and workload.memory:
                budgets.append((float(workload.memory.removesuffix("GiB")), row["step_ms"], ""))
            elif "reserved_gib" in row:
                checkpoints = workload.memory or "checkpoint" in workload.variants
                others.append(
                    (row["reserved_gib"], row["step_ms"], _label(system) + ", checkpointing" * bool(checkpoints))
                )
    models = {name.partition("+")[0] for name in workloads}
    if not budgets or len(models) > 1:
        raise BenchmarkError("This chart takes variants of one workload, some with a budget. Choose them with --only.")
    gibs, times, _ = zip(*budgets, *others)
    across, up = _ticks(min(gibs), max(gibs)), _ticks(0, max(times))

    def at(gib: float, ms: float) -> tuple[float, float]:
        x = PLOT_LEFT + PLOT_WIDTH * (gib - across[0]) / (across[-1] - across[0])
        return round(x, 1), round(PLOT_BOTTOM - PLOT_HEIGHT * ms / up[-1], 1)

    svg = _titled(f"A step of {models.pop()} on {device}: time against memory")
    for ms in up:
        y = at(0, ms)[1]
        _add(svg, "line", x1=PLOT_LEFT, x2=PLOT_LEFT + PLOT_WIDTH, y1=y, y2=y, stroke=THEIRS, stroke_width=0.5)
        _add(svg, "text", f"{ms:g} ms", x=PLOT_LEFT - 8, y=y + 4, text_anchor="end", fill=FAINT)
    for gib in across:
        _add(svg, "text", f"{gib:g} GiB", x=at(gib, 0)[0], y=PLOT_BOTTOM + 20, text_anchor="middle", fill=FAINT)
    line = [at(gib, ms) for gib, ms, _ in sorted(budgets)]
    _add(svg, "polyline", points=" ".join(f"{x},{y}" for x, y in line), fill="none", stroke=OURS, stroke_width=2)
    _add(svg, "text", "distfuse with this budget", x=line[-1][0], y=line[-1][1] + 46, text_anchor="middle", fill=OURS)
    for gib, ms, label in budgets + others:
        x, y = at(gib, ms)
        _add(svg, "circle", cx=x, cy=y, r=4, fill=FAINT if label else OURS)
        if label:
            _add(svg, "text", f"{label}: {ms:.0f}", x=x - 4, y=y - 10, fill=INK)
        else:
            _add(svg, "text", f"{ms:.0f}", x=x, y=y + 19, text_anchor="middle", fill=OURS)
    return _finished(svg, PLOT_BOTTOM + 36)
