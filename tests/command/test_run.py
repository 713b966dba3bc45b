import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import distfuse
from distfuse.command import main
from distfuse.hf.unmodified import Adopted
from tests import forking

ROOT = Path(__file__).parents[2]


def run(folder, script, *options, python=sys.executable):
    """By default in a new interpreter, which has not imported transformers."""
    (folder / "train.py").write_text(script)
    command = [python, "-m", "distfuse", "run", *options, "train.py", "--config", "a b", "-h"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def test_a_script_gets_its_arguments_and_neighbours_and_a_warning_if_it_has_no_model(tmp_path):
    (tmp_path / "neighbour.py").touch()
    done = run(
        tmp_path, "import sys, neighbour; print(__name__, __file__, sys.argv[1:], 'transformers' in sys.modules)"
    )
    assert (done.returncode, done.stdout) == (0, f"__main__ {tmp_path}/train.py ['--config', 'a b', '-h'] False\n")
    assert "warning: nothing was compiled" in done.stderr


def test_a_script_keeps_its_exit_status(tmp_path):
    assert run(tmp_path, "raise SystemExit(7)", python=forking.PYTHON).returncode == 7


def test_the_padding_option_reaches_the_scripts_models(tmp_path):
    script = """
import accelerate, torch
class Model(torch.nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids).exp()
model = accelerate.Accelerator().prepare(Model(3, 1))
print(model(torch.tensor([[1, 2]]), torch.tensor([[1, 0]])).flatten().bool().tolist())
"""
    assert run(tmp_path, script, "--padding", "skip", python=forking.PYTHON).stdout == "[True, False]\n"
    refused = run(tmp_path, script, "--padding", "none", python=forking.PYTHON)
    assert refused.returncode == 2 and "compute" in refused.stderr


def test_a_module_that_does_not_exist_is_refused(tmp_path):
    done = run(tmp_path, "", "-m", "absent", python=forking.PYTHON)
    assert done.returncode == 2 and "There is no module absent" in done.stderr


def test_precision_and_accumulation_reach_the_script_unless_it_disagrees(tmp_path):
    (tmp_path / "config").write_text("distributed_type: NO\nmixed_precision: bf16\ngradient_accumulation_steps: 3")
    script = """
import accelerate, torch, transformers
accelerator = accelerate.Accelerator()
print(accelerator.mixed_precision, accelerator.gradient_accumulation_steps)
trainer = transformers.Trainer(torch.nn.Linear(1, 1), transformers.TrainingArguments(__file__ + ".out"))
print(trainer.accelerator.mixed_precision, trainer.args.gradient_accumulation_steps)
accelerate.Accelerator(gradient_accumulation_steps=4)
"""
    done = run(tmp_path, script, "--config", tmp_path / "config")
    assert (done.returncode, done.stdout) == (2, "bf16 3\nbf16 3\n"), done.stderr
    assert "gradient_accumulation_steps: 3, but the script asks for 4" in done.stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("distributed_type: MULTI_CPU\nnum_processes: 2", "num_processes: 2, but the job has 1"),
        ("distributed_type: MULTI_CPU\nnum_machines: 2", "num_machines: 2, but the job has 1"),
        ("distributed_type: MULTI_CPU\nmixed_precision: fp16", "fp16 needs a GPU"),
        ("distributed_type: DEEPSPEED", "distributed_type: DEEPSPEED"),
    ],
)
def test_a_config_that_does_not_fit_the_job_is_refused_before_the_script(
    tmp_path, monkeypatch, capsys, config, message
):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "config").write_text(config)
    (tmp_path / "train.py").write_text("raise AssertionError")
    assert main(["run", "--config", str(tmp_path / "config"), str(tmp_path / "train.py")]) == 2
    assert message in capsys.readouterr().err


def test_the_report_keeps_no_discarded_model_alive(capsys):
    adopted, model = Adopted(speaks=True), distfuse.jit(torch.nn.Linear(2, 2))
    adopted.add(model)
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    adopted.report()
    assert weight() is None
    assert "warning: nothing was compiled, as no layer of Linear" in capsys.readouterr().err
