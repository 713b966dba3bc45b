"""`distfuse finetune` as a script, for launchers that want one."""

import argparse
import sys

from distfuse.command import finetune

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=finetune.__doc__)
    finetune.declare(parser)
    sys.exit(finetune.execute(parser.parse_args()))
