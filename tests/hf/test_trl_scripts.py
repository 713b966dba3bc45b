"""trl's own command lines, with the configs of launch/trl, log under `distfuse run` what they log under Python."""

import json
import os
import re
import subprocess

import pytest

from tests.hf import test_trl
from tests.hf.test_unmodified import ENVIRONMENT, MPIRUN, PYTHON, ROOT, RUN, in_fp32, needs_mpirun

pytest.importorskip("trl")
pytestmark = pytest.mark.long


@pytest.fixture
def train(tiny_llama, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    tiny_llama(pad_token_id=95, eos_token_id=96).save_pretrained(model)
    test_trl.tokenizer().save_pretrained(model)

    def run(launcher, kind, *options):
        data, output = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("output")
        (data / "train.jsonl").write_text("\n".join(map(json.dumps, test_trl.records(kind.upper()))))
        small = dict(model_name_or_path=model, dataset_name=data, output_dir=output, dtype="float32", bf16="false")
        small |= dict(max_steps=3, logging_steps=1, per_device_train_batch_size=4, use_cpu="true", optim="sgd")
        flags = [part for name, value in (small | {"learning_rate": 0.1}).items() for part in (f"--{name}", value)]
        script = ["-m", f"trl.scripts.{kind}", "--config", ROOT / f"launch/trl/{kind}.yaml", *flags, *options]
        environment = os.environ | ENVIRONMENT | {"HF_DATASETS_CACHE": str(data / "cache")}
        command = [*map(str, launcher + script)]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        history = json.loads((output / "checkpoint-3/trainer_state.json").read_text())["log_history"]
        return history, "".join(re.findall(r"distfuse: .*", done.stderr))

    return run


def assert_compiled_and_equal(got, want):
    assert "a function of the logits" in got[1] and got[1].endswith(" 0 fallbacks")
    assert len(want[0]) == 3 and all(row["grad_norm"] > 0 for row in want[0])
    for log, _ in (got, want):  # At first the model is its reference, and this counts the signs of rounding errors.
        log[0].pop("rewards/accuracies", None)
    assert got[0] == [pytest.approx(row, rel=1e-3, abs=1e-4) for row in want[0]]


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_alone(kind, train):
    assert_compiled_and_equal(train([*PYTHON, *RUN], kind), train(PYTHON, kind))


@needs_mpirun
@pytest.mark.parametrize(("kind", "lora"), [("sft", "true"), ("dpo", "true"), ("dpo", "false")])
def test_under_tp_and_with_a_reference_model(kind, lora, train, tmp_path):
    launcher = [*MPIRUN, *RUN, "--config", in_fp32("tensor_parallel.yaml", tmp_path)]
    assert_compiled_and_equal(train(launcher, kind, "--use_peft", lora), train(PYTHON, kind, "--use_peft", lora))


@needs_mpirun
@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_under_cp(kind, train, tmp_path):
    config = in_fp32("tensor_parallel.yaml", tmp_path)
    config.write_text(config.read_text().replace("tp_size", "cp_size"))
    assert_compiled_and_equal(train([*MPIRUN, *RUN, "--config", config], kind), train(PYTHON, kind))


# Once the group is destroyed, torch's DDP may free it with the GIL held, and wait for a thread that needs the GIL.
HOLDING_THE_GROUP = """
import atexit, runpy, sys
import torch.distributed as dist

def destroy(*args, destroy=dist.destroy_process_group):
    atexit.register(id, dist.group.WORLD)
    destroy(*args)

dist.destroy_process_group = destroy
del sys.argv[:2]  # This file, and -m.
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""


@needs_mpirun
@pytest.mark.parametrize("config", ["cpu.yaml", "fsdp2.yaml"])
def test_on_two_ranks_of_data_with_a_reference_model(config, train, tmp_path):
    (holding := tmp_path / "holding.py").write_text(HOLDING_THE_GROUP)
    stock = [*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", holding]
    launchers = [*MPIRUN, *RUN, "--config", in_fp32(config, tmp_path)], stock
    assert_compiled_and_equal(*(train(launcher, "dpo", "--use_peft", "false") for launcher in launchers))
