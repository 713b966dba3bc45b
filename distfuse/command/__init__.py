"""The `distfuse` command."""

import argparse
import importlib.metadata
from collections.abc import Sequence

from distfuse.command import cache, doctor, estimate, finetune, report, run

# A sub-command is a module: its docstring is its help, `declare` adds its options, `execute` returns the exit status.
COMMANDS = {"finetune": finetune, "run": run, "estimate": estimate, "report": report, "doctor": doctor, "cache": cache}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("distfuse", description="A fusion compiler for fine-tuning PyTorch models.")
    parser.add_argument("--version", action="version", version=f"distfuse {_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.declare(commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False))
    options = parser.parse_args(arguments)
    return COMMANDS[options.command].execute(options)


def _version() -> str:
    try:
        return importlib.metadata.version("distfuse")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"
