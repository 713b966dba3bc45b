"""Tell where a recorded step's time goes, and which rank holds the others up."""

import argparse
import json
import os
import sys
from pathlib import Path

from distfuse.profiling import files, page, perfetto, ranks, summary, text


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="where DISTFUSE_PROFILE or distfuse.profile wrote")
    parser.add_argument("--against", type=Path, metavar="DIRECTORY", help="show what changed since this other run")
    parser.add_argument("--rows", type=_positive, default=25, metavar="N", help="rows in the table (default: 25)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    for option, name, what in (("--html", "report.html", "a page"), ("--trace", "trace.json", "a Perfetto trace")):
        explanation = f"also write {what} (default: {name} in the directory)"
        parser.add_argument(option, nargs="?", const=True, type=Path, metavar="FILE", help=explanation)


def execute(options: argparse.Namespace) -> int:
    try:
        _report(options)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (files.ProfileError, OSError) as error:
        print(f"distfuse: error: {error}", file=sys.stderr)
        return 1
    return 0


def _positive(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError("must be a whole number, at least 1")
    return int(value)


def _report(options: argparse.Namespace) -> None:
    html, trace = _output(options, "html", "report.html"), _output(options, "trace", "trace.json")
    run = files.read(options.directory)
    together = ranks.line_up(run.profiles)
    found = summary.summarize(run, together)
    if options.against:
        other = files.read(options.against)
        found["against"] = summary.compare(found, summary.summarize(other, ranks.line_up(other.profiles)))
    if html:
        html.write_text(page.render_page(found, run, together), "utf-8")
    if trace:
        perfetto.write_trace(trace, run, together)
    print(json.dumps(found) if options.json else text.render(found, options.rows), flush=True)
    for path in filter(None, (html, trace)):
        print(f"distfuse: wrote {path}", file=sys.stderr)


def _output(options: argparse.Namespace, option: str, default: str) -> Path | None:
    given = getattr(options, option)
    path = options.directory / default if given is True else given
    if path and path.match("rank-*.json"):
        raise files.ProfileError(f"--{option} {path} would take the place of a rank's profile: choose another name.")
    return path
