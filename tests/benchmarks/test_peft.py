import argparse
import sys

import benchmark_peft
import harness
import models
import pytest
import torch
import transformers

from tests import forking

CPU, META = torch.device("cpu"), torch.device("meta")
OWN_CODE = """
import transformers

class OwnModel(transformers.Qwen2ForCausalLM):
    pass
"""


def test_it_trains_compiled_and_reports_compiling_apart(tmp_path, monkeypatch, capsys):
    arguments = ["--model", "tiny", "--fixed-num-hidden-layers", 1, "--max-steps", 6, "--skip-iters", 2, "--mbs", 2]
    arguments += ["--seq-length", 16, "--peak-tflops", 2, "--verbose", "--json", tmp_path / "report.json"]
    monkeypatch.setattr(sys, "argv", ["benchmark_peft.py", *map(str, arguments)])
    benchmark_peft.benchmark(benchmark_peft.parse_arguments(), argparse.Namespace(rank=0, size=1, device=CPU))
    result = harness.read_report(tmp_path / "report.json", "peft")["result"]
    assert "built-in sizes, offline" in capsys.readouterr().out
    assert result["fusions"] and not result["fallbacks"]
    assert len(set(result["losses"])) == 6 and result["timed_steps"] == 4
    assert result["tokens_per_s"] == pytest.approx(32e3 / result["mean_ms"])
    assert result["share_of_peak"] == pytest.approx(result["tflops"] / 2)


@pytest.mark.long
def test_it_runs_a_folders_own_code_on_two_ranks(run_script, tmp_path):
    sizes = {key: size for key, size in models.KNOWN["tiny"].items() if key != "model_type"}
    config = transformers.Qwen2Config(**sizes, auto_map={"AutoModelForCausalLM": "own.OwnModel"})
    config.save_pretrained(tmp_path / "model")
    (tmp_path / "model/own.py").write_text(OWN_CODE)
    report, printed = run_script(
        "benchmark_peft.py",
        *["--model", tmp_path / "model", "--trust-remote-code", "--fixed-num-hidden-layers", 3, "--compile", "eager"],
        *["--max-steps", 3, "--skip-iters", 1, "--seq-length", 16, "--grad-acc-steps", 3, "--gradient-checkpointing"],
        launcher=[
            forking.PYTHON,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ],
    )
    assert "OwnModel; 3 layers" in printed
    assert report["result"]["tokens"] == [2 * 3 * 16] * 3


@pytest.mark.long
@pytest.mark.parametrize(("axis", "streams"), [("cp", 1), ("ep", 2)])
def test_ranks_of_cp_share_a_batch_and_those_of_ep_do_not(run_script, axis, streams):
    report, _ = run_script(
        "benchmark_peft.py",
        *["--model", "tiny-experts", "--mesh", f"{axis}=2", "--compile", "eager"],
        *["--max-steps", 2, "--skip-iters", 1, "--seq-length", 16],
        launcher=[forking.PYTHON, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"],
    )
    assert report["result"]["tokens"] == [streams * 16] * 2


def test_accumulating_gives_the_gradient_of_the_whole_batch():
    model = models.random_model(models.known_config("tiny"), torch.float32, None, CPU)
    tokens = torch.randint(512, (4, 8))
    results = []
    for parts in (1, 2):
        batches = [{"input_ids": part, "labels": part} for part in tokens.chunk(parts)]
        results.append(
            [harness.accumulate_gradients(model, batches, torch.float32), [p.grad for p in model.parameters()]]
        )
        model.zero_grad()
    torch.testing.assert_close(*results)


def test_streams_share_their_varying_lengths_but_not_their_tokens():
    options = argparse.Namespace(mbs=1, seq_length=64, var_seq_length=True)
    streams = [benchmark_peft.draw_batches(options, 512, stream, CPU) for stream in range(2)]
    pairs = [[next(stream)["input_ids"] for stream in streams] for _ in range(8)]
    assert all(ours.shape == theirs.shape and not ours.equal(theirs) for ours, theirs in pairs)
    assert len({ours.shape for ours, _ in pairs}) > 4


def test_a_late_compilation_on_one_rank_stays_out_of_the_throughput():
    def steps(*times):
        return [{"ms": ms, "compiled": ms > 1000, "loss": 1.0, "tokens": 50, "flops": 1} for ms in times]

    merged = benchmark_peft.merge_ranks([steps(9000, 300, 100, 80, 90), steps(8000, 200, 70, 5000, 100)], streams=2)
    result = benchmark_peft.throughput(merged, skipped=2)
    assert (result["tokens_per_s"], result["compile_s"], result["warm_up_s"]) == pytest.approx((1000, 14, 0.3))


# Billions of weights, in all and for one token, as each model's makers give them.
@pytest.mark.parametrize(
    ("name", "total", "active"),
    [
        ("meta-llama/Llama-3.2-1B", 1.23, 1.23),
        ("meta-llama/Llama-3.1-8B", 8.03, 8.03),
        ("Qwen/Qwen2.5-0.5B", 0.49, 0.49),
        ("google/gemma-3-1b-pt", 1.0, 1.0),
        ("Qwen/Qwen3-30B-A3B", 30.5, 3.3),
        ("mistralai/Mixtral-8x7B-v0.1", 46.7, 12.9),
        ("deepseek-ai/DeepSeek-V2.5", 236, 21),
        ("deepseek-ai/DeepSeek-V3", 671, 37),
    ],
)
def test_built_in_sizes_add_up_to_the_published_ones(name, total, active):
    model = models.random_model(models.known_config(name), torch.bfloat16, "eager", META)
    looked_up = 0 if model.config.tie_word_embeddings else model.get_input_embeddings().weight.numel()
    assert model.num_parameters() / 1e9 == pytest.approx(total, rel=0.01)
    assert (benchmark_peft.active_weights(model) + looked_up) / 1e9 == pytest.approx(active, rel=0.02)


@pytest.mark.parametrize("name", ["deepseek-ai/DeepSeek-V2.5", "mistralai/Mixtral-8x7B-v0.1", "Qwen/Qwen3-30B-A3B"])
def test_every_linear_and_every_fused_expert_weight_gets_an_adapter(name):
    model = models.random_model(models.known_config(name, layers=2), torch.bfloat16, "eager", META)
    linears = models.linear_names(model)
    adapters = [module for module in models.add_lora(model).modules() if hasattr(module, "lora_A")]
    ranks = [(getattr(module, "parameter_name", "linear"), module.r["default"]) for module in adapters]
    assert set(ranks) == {("linear", 16), ("gate_up_proj", 32), ("down_proj", 16)}
    assert ranks.count(("linear", 16)) == len(linears)
    assert {module.scaling["default"] for module in adapters} == {2}


@pytest.mark.parametrize("text", ["dp", "dp=two", "pp=2", "dp=2,dp=2"])
def test_a_malformed_mesh_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        benchmark_peft.mesh_sizes(text)
