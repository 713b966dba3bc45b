"""Draws step reports as an SVG bar chart: a panel for each workload, with its floor as a line."""

from typing import Any
from xml.etree import ElementTree

from harness import BenchmarkError
from table import timed_rows

WIDTH, LEFT, LONGEST_BAR, PITCH = 800, 230, 400, 22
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


def draw_chart(reports: list[dict[str, Any]], only: list[str] | None = None) -> str:
    device, panels = timed_rows(reports)
    if missing := [workload for workload in only or () if workload not in panels]:
        raise BenchmarkError(f"These reports have no time for {missing[0]}. Choose from {', '.join(panels)}.")
    svg = ElementTree.Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    title = f"One training step on {device}: time and memory reserved, less is better"
    _add(svg, "title", title)
    _add(svg, "rect", width="100%", height="100%", fill="white")
    _add(svg, "text", title, x=16, y=26, font_size=15, fill=INK)
    y = 58
    for workload in only or panels:
        y = _panel(svg, workload, panels[workload], y)
    svg.attrib |= {"font-size": "13", "width": str(WIDTH), "height": str(y - 12), "viewBox": f"0 0 {WIDTH} {y - 12}"}
    ElementTree.indent(svg)
    return ElementTree.tostring(svg, encoding="unicode") + "\n"
