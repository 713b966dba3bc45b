"""Fine-tune a causal language model with LoRA. Run the same command again to resume."""

import argparse
import io
import sys

from distfuse.capture.budget.sizes import BudgetError
from distfuse.hf.finetune import options
from distfuse.hf.finetune.errors import InputError, printable
from distfuse.jitting import jit

declare = options.declare


def execute(arguments: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The job shows a row, which the locale's encoding may not hold.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            chosen = options.resolve(arguments)
            from distfuse.hf.finetune.job import finetune  # It takes seconds, which the other commands need not.
        except ModuleNotFoundError as error:
            raise InputError(f"Fine-tuning needs {error.name}. Install distfuse with its extra [train].") from None
        finetune(chosen, jit)
    except (InputError, BudgetError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
