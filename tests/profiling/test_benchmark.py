import json
import os
import subprocess
from pathlib import Path

import pytest

from tests import forking

ROOT = Path(__file__).parents[2]


@pytest.mark.long
def test_the_benchmark_accounts_for_a_tiny_models_step(tmp_path):
    command = [forking.PYTHON, ROOT / "benchmarks/benchmark_profile.py", "tiny", "--steps", "2", "--keep", tmp_path]
    subprocess.run(
        [*command, "--json", tmp_path / "result.json"], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )
    result = json.loads((tmp_path / "result.json").read_text())
    assert all(result["ms_by_kind"][kind] > 0 for kind in ("fusion", "library", "outside"))
    assert (tmp_path / "report.html").is_file() and len(result["times_ms"]["recording"]) == 2
