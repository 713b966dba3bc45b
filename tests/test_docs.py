"""The docs against the code. `python -m tests.test_docs` brings the listings of docs/compiler.md up to date."""

import linecache
import re
from pathlib import Path

import pytest

import distfuse
from distfuse.compile import pipeline

ROOT = Path(__file__).parent.parent
COMPILER = ROOT / "docs" / "compiler.md"
LISTING = re.compile(r"(?<=<!-- )(?P<name>[\w ]+)(?P<fence> -->\n```\w*\n).*?(?=\n```)", re.S)


def with_true_listings(page):
    """A listing follows a comment that names a stage or a kernel of the page's first example, or says `explain`."""
    example, scope = re.search(r"```python\n(.*?)```", page, re.S)[1], {"__name__": "example"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DISTFUSE_EXECUTOR", "interpreter")
        patch.setattr(pipeline, "cached", lambda _content, make, on_disk: (make(), False))
        patch.setitem(linecache.cache, "example.py", (len(example), None, example.splitlines(True), "example.py"))
        exec(compile(example, "example.py", "exec"), scope)
        explanation = distfuse.explain(scope["model"])
    (graph,) = explanation.graphs
    texts = {fusion.name: fusion.source[fusion.source.index("@triton.jit") :] for fusion in graph.fusions}
    stages = {name: re.sub(r" *# example\.py:.*\n", "", text) for name, text in graph.stages.items()}
    texts |= {"explain": str(explanation), **stages}
    return LISTING.sub(lambda found: found["name"] + found["fence"] + texts[found["name"]].strip(), page), stages


def test_the_compilers_page_shows_what_every_stage_makes_of_its_example():
    page = COMPILER.read_text()
    true, stages = with_true_listings(page)
    assert page == true, "run `python -m tests.test_docs`, and read the text around what it changes"
    shown = {stages.get(found["name"]) for found in LISTING.finditer(page)}
    assert [name for name, text in stages.items() if text not in shown] == []


def anchors(page):
    titles = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_between_pages_leads_somewhere():
    broken = []
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


if __name__ == "__main__":
    COMPILER.write_text(with_true_listings(COMPILER.read_text())[0])
