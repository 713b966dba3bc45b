import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from records import read_records
from safetensors.torch import load_file
from tokenizing import collate, split, tokenize

from tests import forking

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "launch/finetune.py"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ENVIRONMENT = {
    "PATH": PATH,
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
# Runs the script, and dies without warning halfway through a file of the checkpoint that is named first.
KILLED_WHILE_SAVING = f"""
import os, runpy, signal, sys, torch
checkpoint, save = sys.argv.pop(1), torch.save
def save_half(content, path, **options):
    save(content, path, **options)
    if str(path).endswith(checkpoint + "/optimizer.pt"):
        os.truncate(path, os.path.getsize(path) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_half
sys.path.insert(0, {str(SCRIPT.parent)!r})
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""


def run(*command):
    return subprocess.run(
        [str(part) for part in command], env=os.environ | ENVIRONMENT, capture_output=True, text=True, timeout=600
    )


@pytest.fixture(scope="module")
def job(model_folder):
    # Answers of uneven length, so that a wrong weighting of ranks or passes changes the result.
    records = [{"prompt": f"Count to {n % 7 + 1}:", "completion": " one" * (n % 7 + 1)} for n in range(30)]
    data = model_folder / "data.jsonl"
    data.write_text("\n".join(map(json.dumps, records)))
    return [model_folder, data, "--steps", 9, "--batch-size", 4, "--learning-rate", 5e-3, "--save-every", 3]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    done = run(forking.PYTHON, SCRIPT, *job, "--compile", "eager", "--output", output)
    assert done.returncode == 0, done.stderr
    return output


def result(output):
    return json.loads((output / "result.json").read_text())


def adapter(output):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(output / "adapter_model.safetensors").items())]
    )


def test_stock_peft_loads_the_adapter_and_finds_the_reported_losses(job, unbroken, tokenizer):
    batch = collate(split(tokenize(read_records(job[1]), tokenizer, 512)[0], 64)[1])
    base = transformers.AutoModelForCausalLM.from_pretrained(job[0])
    before = base(**batch).loss.item()
    after = peft.PeftModel.from_pretrained(base, unbroken)(**batch).loss.item()
    assert after < before - 0.1
    assert (result(unbroken)["loss_before"], result(unbroken)["loss_after"]) == pytest.approx((before, after), abs=1e-4)


def test_distfuse_trains_as_eager_does(job, unbroken, tmp_path):
    done = run(forking.PYTHON, SCRIPT, *job, "--gradient-checkpointing", "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert result(tmp_path)["fusions"] and not result(tmp_path)["fallbacks"]
    assert result(tmp_path)["loss_after"] == pytest.approx(result(unbroken)["loss_after"], abs=1e-3)


@pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="needs mpirun")
def test_a_run_killed_while_saving_resumes_on_other_ranks_to_the_same_weights(job, unbroken, tmp_path):
    arguments = [*job, "--compile", "eager", "--output", tmp_path]
    killed = run(forking.PYTHON, "-c", KILLED_WHILE_SAVING, "checkpoint-6", *arguments)
    assert killed.returncode == -9, killed.stderr
    assert not (tmp_path / "adapter_config.json").exists()

    resumed = run("mpirun", "-np", 2, forking.PYTHON, SCRIPT, *arguments, "--accumulate", 2, "--mesh", "fsdp=2")
    assert resumed.returncode == 0, resumed.stderr
    assert f"Resuming from {tmp_path}/checkpoints/step-3" in resumed.stdout
    torch.testing.assert_close(adapter(tmp_path), adapter(unbroken), rtol=0, atol=1e-4)
    assert result(tmp_path)["loss_after"] == pytest.approx(result(unbroken)["loss_after"], abs=1e-4)


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does():
    from finetune import InputError, rows_per_pass

    assert rows_per_pass(12, accumulate=2, ranks=3) == 2
    with pytest.raises(InputError, match="such as 12"):
        rows_per_pass(8, accumulate=2, ranks=3)


def test_a_folder_without_a_tokenizer_or_with_cut_off_weights_is_named(tmp_path):
    from finetune import InputError, load, load_tokenizer

    transformers.Qwen2Config(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(InputError, match="tokenizer"):
        load_tokenizer(argparse.Namespace(model=tmp_path, chat_template=None))
    with pytest.raises(InputError, match="are damaged"):
        load(transformers.AutoModelForCausalLM, tmp_path)
