import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from distfuse.hf.finetune.errors import InputError, writing
from tests import forking

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "launch/finetune.py"
COMMAND = [forking.PYTHON, "-m", "distfuse", "finetune"]
RELEASED = ROOT / "tests/released/finetune"
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
ENVIRONMENT = {
    "PATH": PATH,
    "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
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
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
# Runs the script with files limited to a size, so that writes fail as on a full disk.
WITH_SMALL_FILES = f"""
import resource, runpy, sys
size = int(sys.argv.pop(1))
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
# Runs the script with a tokenizing pass that says when it starts, and outlasts the ranks' timeout.
WITH_SLOW_DATA = f"""
import runpy, time
import distfuse
from distfuse.hf.finetune import job, preparing
distfuse.init(timeout=5)
prepare = preparing.prepare
preparing.prepare = lambda *given: print("Tokenizing", flush=True) or time.sleep(7) or prepare(*given)
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
# Runs the script as under a locale that has no ⟦.
IN_ASCII = f"""
import runpy, sys
sys.stdout.reconfigure(encoding="ascii", errors="strict")
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun", path=PATH), reason="needs mpirun")


def run(*command, **variables):
    environment = os.environ | ENVIRONMENT | variables
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=600)


def finish(*arguments, **variables):
    done = run(*COMMAND, *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
    (output / "log").write_text(finish(*job, "--compile", "eager", "--output", output, "--merge"))
    return output


def result(output):
    return json.loads((output / "result.json").read_text())


def adapter(output):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(output / "adapter_model.safetensors").items())]
    )


def batch_of(pairs, tokenizer):
    """Without the job's own code. The tokenizer has a token for each byte."""
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(
        [pair["prompt"] + pair["completion"] + "</s>" for pair in pairs], padding=True, return_tensors="pt"
    )
    asked = torch.arange(batch.input_ids.shape[1]) < torch.tensor([[len(pair["prompt"])] for pair in pairs])
    return {
        "input_ids": batch.input_ids,
        "labels": batch.input_ids.masked_fill(asked | ~batch.attention_mask.bool(), -100),
    }


def test_stock_peft_loads_the_adapter_and_finds_the_reported_losses(job, unbroken, tokenizer):
    batch = batch_of([json.loads(job[1].read_text().splitlines()[n]) for n in (27, 12, 24)], tokenizer)
    base = transformers.AutoModelForCausalLM.from_pretrained(job[0])
    before = base(**batch).loss.item()
    after = peft.PeftModel.from_pretrained(base, unbroken)(**batch).loss.item()
    assert after < before - 0.1
    assert (result(unbroken)["loss_before"], result(unbroken)["loss_after"]) == pytest.approx((before, after), abs=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(unbroken / "merged").chat_template == tokenizer.chat_template
    merged = transformers.AutoModelForCausalLM.from_pretrained(unbroken / "merged")
    assert merged(**batch).loss.item() == pytest.approx(after, abs=1e-4)
    assert merged.config.use_cache and not [name for name in merged.state_dict() if "lora" in name]


def test_a_run_shows_a_row_first_and_its_speed_and_memory_last(unbroken):
    log, found = (unbroken / "log").read_text(), result(unbroken)
    figures = f"{found['tokens_per_second']:.0f} tokens per second; peak memory {found['peak_memory'] / 2**30:.2f} GiB"
    assert log.index("Count to 1:⟦ one</s>⟧") < log.index("loss before") < log.index(figures)
    assert not (unbroken / "unfinished").exists()


def test_a_dry_run_loads_no_weights_and_writes_nothing(job, tmp_path):
    shutil.copytree(job[0], tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "job.yaml").write_text(f"data: {job[1]}\noutput: {tmp_path}/out\nepochs: 2\nbatch-size: 4")
    said = run(
        forking.PYTHON, "-c", IN_ASCII, tmp_path / "model", "--config", tmp_path / "job.yaml", "--dry-run"
    ).stdout
    assert r"Count to 1:\u27e6 one</s>\u27e7" in said
    assert "27 rows, 3 more held out" in said and "14 steps of 4 rows" in said
    assert not (tmp_path / "out").exists()


def logged(output, key):
    state = json.loads((max(output.glob("checkpoints/*")) / "trainer_state.json").read_text())
    return {entry["step"]: entry[key] for entry in state["log_history"] if key in entry}


@pytest.mark.long
def test_an_extended_run_with_an_evaluation_file_ends_as_one_that_was_long_from_the_start(job, tokenizer, tmp_path):
    pairs = [{"prompt": "Count to 2:", "completion": " one two"}, {"prompt": "Go:", "completion": " one"}]
    (tmp_path / "eval.json").write_text(json.dumps(pairs))
    arguments = [*job, "--compile", "eager", "--schedule", "constant", "--warmup", 2, "--lora-dropout", 0.1]
    arguments += ["--eval-data", tmp_path / "eval.json", "--eval-every", 2]
    finish(*arguments, "--output", tmp_path / "long", "--steps", 7)
    finish(*arguments, "--output", tmp_path / "extended", "--steps", 4)
    assert "30 rows, 2 more held out" in finish(*arguments, "--output", tmp_path / "extended", "--steps", 7)
    torch.testing.assert_close(adapter(tmp_path / "extended"), adapter(tmp_path / "long"), rtol=0, atol=1e-6)
    assert list(logged(tmp_path / "long", "learning_rate").values()) == pytest.approx([0, 2.5e-3] + [5e-3] * 5)
    losses = logged(tmp_path / "extended", "eval_loss")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "extended")
    assert list(losses)[:3] == [2, 4, 6]
    assert result(tmp_path / "extended")["loss_after"] == pytest.approx(
        model(**batch_of(pairs, tokenizer)).loss.item(), abs=1e-4
    )


@pytest.fixture
def released(tmp_path):
    """The script's arguments for a copy of a run that the first release finished."""
    shutil.copytree(RELEASED / "run", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("checkpoints/*/settings.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"model": str((RELEASED / "model").resolve())}))
    flags = "--steps 6 --save-every 3 --batch-size 2 --length 64 --rank 2 --learning-rate 1e-2 --compile eager"
    return [RELEASED / "model", RELEASED / "data.jsonl", "--output", tmp_path, *flags.split()]


def test_a_checkpoint_of_the_first_release_resumes_to_its_weights_and_result(released, tmp_path):
    shutil.rmtree(tmp_path / "checkpoints/step-6")
    (tmp_path / "adapter_model.safetensors").unlink()
    done = run(forking.PYTHON, SCRIPT, *released)
    assert "Resuming from" in done.stdout and done.returncode == 0, done.stderr
    torch.testing.assert_close(adapter(tmp_path), adapter(RELEASED / "run"), rtol=0, atol=1e-5)
    then = result(RELEASED / "run") | {"model": result(tmp_path)["model"]}
    assert {key: result(tmp_path)[key] for key in then} == pytest.approx(then, abs=1e-5)


def test_a_finished_run_can_be_merged_and_then_extended_on_its_new_schedule(released, tmp_path):
    finish(*released, "--merge")
    assert torch.equal(adapter(tmp_path), adapter(RELEASED / "run"))
    finish(*released, "--merge", "--steps", 8)
    assert result(tmp_path / "merged")["steps"] == 8
    rates = logged(tmp_path, "learning_rate")
    assert (rates[7], rates[8]) == pytest.approx((1e-2 * 2 / 8, 1e-2 / 8))


@pytest.mark.long(but=["*optimizer.pt"])
@pytest.mark.parametrize(
    ("size", "file"),
    [(1000, "rows/training"), (20_000, r"checkpoint-3/\*.safetensors"), (50_000, "checkpoint-3/optimizer.pt")],
)
def test_a_failed_write_names_its_file_and_the_cure(job, tmp_path, size, file):
    done = run(forking.PYTHON, "-c", WITH_SMALL_FILES, size, *job, "--compile", "eager", "--output", tmp_path / "out")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(f"error: Cannot write .*{file} .*Free some space", done.stderr)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("writer", ["torch.save", "tokenizers", "json"])
def test_every_writers_own_error_for_a_full_disk_is_named(tmp_path, tokenizer, writer):
    writers = {
        "torch.save": lambda path: torch.save(torch.ones(3), path),
        "tokenizers": tokenizer.backend_tokenizer.save,
    }
    with pytest.raises(InputError, match="Free some space"), writing(tmp_path):
        writers.get(writer, lambda path: Path(path).write_text("{}"))("/dev/full")


def test_a_4_bit_model_trains_and_merges_into_whole_weights(job, unbroken, tmp_path):
    pytest.importorskip("bitsandbytes")
    finish(*job, "--compile", "eager", "--load-in-4bit", "--merge", "--output", tmp_path)
    assert 1e-5 < abs(result(tmp_path)["loss_before"] - result(unbroken)["loss_before"]) < 0.05
    assert result(tmp_path)["loss_after"] < result(tmp_path)["loss_before"] - 0.1
    merged, wanted = (load_file(output / "merged/model.safetensors") for output in (tmp_path, unbroken))
    assert {name: weight.shape for name, weight in merged.items()} == {name: w.shape for name, w in wanted.items()}


@pytest.mark.long
def test_tensorboard_gets_the_losses(job, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    finish(*job, "--compile", "eager", "--report-to", "tensorboard", "--eval-every", 9, "--output", tmp_path)
    log = events.EventAccumulator(str(tmp_path / "runs")).Reload()
    assert [event.step for event in log.Scalars("train/loss")] == list(range(1, 10))
    assert log.Scalars("eval/loss")[-1].value == pytest.approx(result(tmp_path)["loss_after"])


@pytest.mark.long
@needs_mpirun
def test_one_rank_tokenizes_for_all_however_long_it_takes(job, unbroken, tmp_path):
    arguments = [*job, "--compile", "eager", "--output", tmp_path]
    done = run("mpirun", "-np", 2, forking.PYTHON, "-c", WITH_SLOW_DATA, *arguments)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Tokenizing") == 1
    torch.testing.assert_close(adapter(tmp_path), adapter(unbroken), rtol=0, atol=1e-4)


@pytest.mark.long(but=["v_proj"])
@pytest.mark.parametrize("targets", ["v_proj", "all-linear"])
def test_distfuse_trains_as_eager_does(job, targets, tmp_path_factory, tmp_path):
    job, eager = [*job, "--lora-targets", targets], tmp_path_factory.mktemp("eager")
    finish(*job, "--compile", "eager", "--output", eager)
    assert result(eager)["loss_after"] < result(eager)["loss_before"] - 0.01
    finish(*job, "--gradient-checkpointing", "--output", tmp_path)
    assert result(tmp_path)["fusions"] and not result(tmp_path)["fallbacks"]
    assert result(tmp_path)["tokens_computed"] < result(tmp_path)["tokens_given"]
    assert result(tmp_path)["loss_after"] == pytest.approx(result(eager)["loss_after"], abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(("memory", "message"), [("10KiB", "needs at least"), ("lots", "such as '24GiB'")])
def test_a_budget_that_will_not_do_is_an_error_without_a_traceback(job, tmp_path, memory, message):
    done = run(*COMMAND, *job, "--compile", "distfuse", "--memory", memory, "--output", tmp_path)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr, done.stderr


@pytest.mark.long
@pytest.mark.parametrize("padding", ["skip", "compute"])
def test_what_happens_to_padding_changes_no_result(job, unbroken, tmp_path, padding):
    finish(*job, "--padding", padding, "--output", tmp_path)
    assert (result(tmp_path)["tokens_computed"] < result(tmp_path)["tokens_given"]) == (padding == "skip")
    assert result(tmp_path)["loss_after"] == pytest.approx(result(unbroken)["loss_after"], abs=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_on_a_gpu_a_run_in_half_precision_trains_and_extends_as_eager_does(job, tmp_path, dtype):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    arguments = [*job, "--batch-size", 8, "--dtype", dtype, "--schedule", "constant", "--eval-every", 3, "--merge"]
    for name, way, steps in [("eager", "eager", 9), ("ours", "distfuse", 6), ("ours", "distfuse", 9)]:
        flags = ["--output", tmp_path / name, "--compile", way, "--steps", steps]
        assert "GiB on the GPU" in finish(*arguments, *flags, CUDA_VISIBLE_DEVICES=first)
    ours, eager = result(tmp_path / "ours/merged"), result(tmp_path / "eager")
    assert ours["fusions"] and not ours["fallbacks"] and ours["loss_after"] < ours["loss_before"] - 0.1
    assert ours["loss_after"] == pytest.approx(eager["loss_after"], abs=0.02)


@needs_mpirun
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


@needs_mpirun
@pytest.mark.long
def test_split_experts_skip_their_padding_and_train_as_one_process(job, tokenizer, tmp_path):
    sizes = dict(hidden_size=32, moe_intermediate_size=16, num_hidden_layers=2, num_attention_heads=4, head_dim=8)
    config = transformers.Qwen3MoeConfig(vocab_size=257, num_experts=4, num_experts_per_tok=2, **sizes)
    torch.manual_seed(0)
    for part in (transformers.Qwen3MoeForCausalLM(config), tokenizer):
        part.save_pretrained(tmp_path / "model")
    arguments = [tmp_path / "model", *job[1:], "--steps", 3, "--batch-size", 24]
    finish(*arguments, "--compile", "eager", "--output", tmp_path / "one")
    split = run("mpirun", "-np", 2, forking.PYTHON, SCRIPT, *arguments, "--mesh", "ep=2", "--output", tmp_path / "two")
    assert split.returncode == 0, split.stderr
    one, two = result(tmp_path / "one"), result(tmp_path / "two")
    assert two["tokens_computed"] < 0.85 * two["tokens_given"] and not two["fallbacks"]
    assert two["loss_after"] == pytest.approx(one["loss_after"], abs=1e-4)


def test_a_batch_that_does_not_divide_is_refused_with_one_that_does():
    from distfuse.hf.finetune.job import require_even_batches

    require_even_batches(12, accumulate=2, ranks=3)
    with pytest.raises(InputError, match="such as 12"):
        require_even_batches(8, accumulate=2, ranks=3)


def test_a_failed_save_is_named_though_another_file_is_as_new(tmp_path):
    (tmp_path / "newer").touch()
    with pytest.raises(InputError, match=r"Cannot write .*missing/state\.pt"), writing(tmp_path):
        torch.save({}, tmp_path / "missing" / "state.pt")
