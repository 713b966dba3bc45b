"""Writes Python's own reference manual as a text file: real prose to train on, with no download."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics


def manual() -> str:
    # Topics repeat whole sections of each other, which would put held-out text among the training text.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].strip().split("\n\n"))
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(manual(), encoding="utf-8")
