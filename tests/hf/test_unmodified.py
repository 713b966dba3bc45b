"""Real processes: a script gives under `distfuse run` what it gives under stock Python or torchrun."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import forking

ROOT = Path(__file__).parents[2]
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ENVIRONMENT = {
    "PATH": PATH,
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
PYTHON = [forking.PYTHON]
RUN = ["-m", "distfuse", "run", "--strict"]
MPIRUN = [ROOT / "launch/mpirun.sh", 2, *PYTHON]
needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="needs mpirun")


@pytest.fixture(scope="module")
def train(tiny_llama, tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    tiny_llama(tie_word_embeddings=True).save_pretrained(model)

    def run(*launcher):
        output = tmp_path_factory.mktemp("output")
        command = [str(part) for part in (*launcher, Path(__file__).with_name("train.py"), model, output)]
        done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return output, done.stderr

    return run


@pytest.fixture(scope="module")
def stock_alone(train):
    return train(*PYTHON)[0]


@pytest.fixture(scope="module")
def stock_pair(train):
    return train(*PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")[0]


def in_fp32(name, folder):
    path = folder / name
    path.write_text((ROOT / "launch/accelerate" / name).read_text().replace("precision: bf16", "precision: 'no'"))
    return path


def assert_compiled_and_equal(output, stderr, stock, mesh=""):
    (line,) = re.findall(r"^distfuse: .*", stderr, re.MULTILINE)
    assert f"PeftModelForCausalLM{mesh} (LlamaDecoderLayer" in line.replace("FSDP", "")
    assert line.endswith(" 0 fallbacks")
    assert "tp" in mesh or ("the head and its loss" if mesh else ", LlamaForCausalLM") in line
    got, want = (json.loads((folder / "result.json").read_text()) for folder in (output, stock))
    assert min(want["grad_norm"]) > 0.3, "the script no longer clips"
    assert got == {name: pytest.approx(values, abs=1e-3) for name, values in want.items()}
    got, want = (load_file(folder / "adapter/adapter_model.safetensors") for folder in (output, stock))
    torch.testing.assert_close(got, want, rtol=0, atol=1e-3)


def test_alone(train, stock_alone):
    """In a new interpreter, where the script is the first to import transformers."""
    assert_compiled_and_equal(*train(sys.executable, *RUN), stock_alone)


@needs_mpirun
@pytest.mark.long
def test_under_mpirun(train, stock_pair):
    assert_compiled_and_equal(*train(*MPIRUN, *RUN, "--config", ROOT / "launch/accelerate/cpu.yaml"), stock_pair)


@pytest.mark.long
def test_fsdp2_under_accelerate_launch(train, stock_pair, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launch = [*PYTHON, "-m", "accelerate.commands.launch", "--main_process_port", port]
    done = train(*launch, "--config_file", in_fp32("fsdp2.yaml", tmp_path), *RUN)
    assert_compiled_and_equal(*done, stock_pair, " on fsdp=2")


@needs_mpirun
@pytest.mark.long
def test_two_ranks_of_tp_train_as_one_process(train, stock_alone, tmp_path):
    done = train(*MPIRUN, *RUN, "--config", in_fp32("tensor_parallel.yaml", tmp_path))
    assert_compiled_and_equal(*done, stock_alone, " on tp=2")


@needs_mpirun
@pytest.mark.long
def test_two_ranks_of_cp_train_as_one_process(train, stock_alone, tmp_path):
    config = in_fp32("tensor_parallel.yaml", tmp_path)
    config.write_text(config.read_text().replace("tp_size", "cp_size"))
    assert_compiled_and_equal(*train(*MPIRUN, *RUN, "--config", config), stock_alone, " on cp=2")
