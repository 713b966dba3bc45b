import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import forking

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# The scripts import their neighbours by name, as they can when they are run.
sys.path.insert(0, str(BENCHMARKS))


@pytest.fixture
def run_script(tmp_path):
    """Runs a benchmark as its user would, and returns its report and what it printed."""

    def run(name, *arguments, launcher=(forking.PYTHON,)):
        report = tmp_path / "report.json"
        command = [str(part) for part in [*launcher, BENCHMARKS / name, *arguments, "--json", report]]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_MODULES_CACHE": str(tmp_path / "modules")}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(report.read_text()), done.stdout

    return run
