"""Show or clear the cache of plans and kernels."""

import argparse
import sys

from distfuse.kernels import storage


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")


def execute(options: argparse.Namespace) -> int:
    try:
        print(_clear() if options.action == "clear" else _show())
    except (OSError, ValueError) as error:
        print(f"distfuse: error: {error}", file=sys.stderr)
        return 1
    return 0


def _amount(entries: list[storage.Entry]) -> str:
    return f"{len(entries)} entries, {sum(entry.size for entry in entries) / 2**20:.1f} MiB"


def _show() -> str:
    entries = storage.entries()
    lines = [f"{storage.cache_directory()}: {_amount(entries)} of at most {storage.limit() / 2**20:g}"]
    for folder in storage.folders():
        lines.append(f"  {folder.name}: {_amount([entry for entry in entries if entry.path.parent == folder])}")
        if reason := storage.distrust(folder):
            lines.append(f"    {reason}")
    return "\n".join(lines)


def _clear() -> str:
    entries = storage.entries()
    for entry in entries:
        entry.path.unlink(missing_ok=True)
    return f"Removed {_amount(entries)} from {storage.cache_directory()}"
