"""The scripts that release 0.1 exported to reproduce failures still run. They are kept just as it wrote them."""

import runpy
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parent / "released").glob("*.py.txt"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_of_the_last_release_runs(script):
    runpy.run_path(str(script))


def test_the_scripts_hold_every_library_op_of_that_release():
    text = "".join(script.read_text() for script in SCRIPTS)
    ops = ["attention", "attention_backward", "grouped_matmul", "grouped_outer", "softmax_statistics"]
    ops += ["linear_cross_entropy", "linear_cross_entropy_weight_grads"]
    assert [op for op in ops if f"OPS[{op!r}]" not in text] == []
