"""Run an unmodified Trainer or Accelerator script, with the ranks started and the model compiled."""

import argparse
import importlib.util
import os
import runpy
import sys
from pathlib import Path

from distfuse.capture.budget.sizes import BudgetError, read_budget
from distfuse.capture.log import PADDINGS, PRECISIONS
from distfuse.hf.accelerate_config import Refusal
from distfuse.hf.startup import settings_of, start
from distfuse.hf.unmodified import adopt_models


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="an accelerate config to honour")
    parser.add_argument("--strict", action="store_true", help="fail where a region would run eagerly")
    parser.add_argument("--padding", choices=PADDINGS, default="auto", help="as for distfuse.jit (default: auto)")
    parser.add_argument("--memory", metavar="SIZE", help="a budget for each GPU, such as 24GiB, or auto")
    parser.add_argument("--precision", choices=PRECISIONS, help="run the blocks' large linears in 8 bits")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument("line", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]")


def execute(options: argparse.Namespace) -> int:
    try:
        _run(options)
    except (Refusal, BudgetError) as refusal:
        print(f"distfuse: error: {refusal}", file=sys.stderr)
        return 2
    return 0


def _run(options: argparse.Namespace) -> None:
    line = options.line[1:] if options.line[:1] == ["--"] else options.line
    if not line:
        raise Refusal("Name a script: distfuse run train.py ARGS")
    if not options.module and not Path(line[0]).is_file():
        raise Refusal(f"There is no script {line[0]}. Put distfuse's options before the script, and its own after it.")
    memory = read_budget(options.memory)
    settings = settings_of(options.config)
    rank = start(settings)
    adopted = adopt_models(
        settings, options.strict, speaks=rank == 0, padding=options.padding, memory=memory, precision=options.precision
    )
    sys.argv = list(line)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if options.module else str(Path(line[0]).resolve().parent)
    if options.module and not _is_importable(line[0]):
        raise Refusal(f"There is no module {line[0]}. After -m, give a name that Python can import, as for python -m.")
    try:
        if options.module:
            runpy.run_module(line[0], run_name="__main__", alter_sys=True)
        else:
            # As under Python, `__file__` must stay right when the script changes its directory.
            runpy.run_path(os.path.abspath(line[0]), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    adopted.report()


def _is_importable(module: str) -> bool:
    """Judged by the top package alone, since looking further would run its code."""
    package = module.partition(".")[0]
    return bool(package) and importlib.util.find_spec(package) is not None
