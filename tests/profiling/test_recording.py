"""Real runs, on whatever device there is."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers.models.llama import modeling_llama

import distfuse
from distfuse.compile.runtime import cuda_graph
from distfuse.compile.runtime.executable import LIVING, OBSERVERS
from distfuse.profiling import files
from tests import forking
from tests.profiling.made_up import report
from tests.replaying import allow_replays
from tests.support import DEVICE, data, indices, leaf, llama, tokens, train_step


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(48, 96, bias=False, device=DEVICE)

    def forward(self, x):
        return torch.tanh(self.up(x)) * 2


def rows_of(summary, **wanted):
    return [row for row in summary["rows"] if wanted.items() <= row.items()]


def test_rows_tell_calls_bytes_flops_direction_and_origin(tmp_path, capsys, executor):
    model, x = distfuse.jit(Gated(), strict=True), data(64, 48)
    optimizers = [torch.optim.SGD(model.parameters(), 0) for _ in range(2)]
    expected = model(x)
    with distfuse.profile(tmp_path):
        for _ in range(3):
            (y := model(x)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    assert torch.equal(y, expected)
    summary = report(capsys, tmp_path, "--json")
    (product,) = rows_of(summary, name="matmul", direction="forward")
    assert (product["calls"], product["region"], product["module"]) == (1, "Gated", "up")
    assert (product["flops"], product["bytes"]) == (2 * 64 * 48 * 96, 4 * (64 * 48 + 48 * 96 + 64 * 96))
    (fusion,) = rows_of(summary, kind="fusion", direction="forward")
    assert fusion["bytes"] == 2 * 4 * 64 * 96 and fusion["share"] > 0 and "= tanh(" in fusion["ir"]
    assert f"def {fusion['name']}(" in fusion["code"] and "return torch.tanh(self.up(x)) * 2" in fusion["source"]
    assert (fusion["registers"] is not None) == (executor == "triton")
    assert rows_of(summary, kind="fusion", direction="backward") and rows_of(summary, kind="outside", name="aten::sum")
    (rank,) = summary["ranks"]
    assert (rank["steps"], rank["compiled_while_recording"]) == (3, 0) and rank["peak_memory"] > 0
    assert sum(row["time_ms"] for row in summary["rows"]) == pytest.approx(rank["step_ms"], rel=0.01)


def test_a_fusion_is_shown_under_the_function_that_most_of_it_comes_from(tmp_path, capsys):
    def block(x, q, cos, sin):
        return norm(x + 1), *modeling_llama.apply_rotary_pos_emb(q, q, cos, sin)

    norm, function = modeling_llama.LlamaRMSNorm(4096).to(DEVICE), distfuse.jit(block, strict=True)
    with distfuse.profile(tmp_path):
        function(data(2048, 4096), data(1, 2, 8, 16), data(1, 8, 16), data(1, 8, 16))
    fusions = rows_of(report(capsys, tmp_path, "--json"), kind="fusion")
    assert {row["function"] for row in fusions} == {"LlamaRMSNorm", "apply_rotary_pos_emb"}
    assert "apply_rotary_pos_emb / fused_" in report(capsys, tmp_path)


def test_bytes_count_only_what_is_touched_and_attention_and_the_head_have_their_flops(tmp_path, capsys):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    def look_up(table, ids, wide):
        return F.embedding(ids, table) + wide[:, :16]

    def head(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels)

    with distfuse.profile(tmp_path):
        distfuse.jit(attend, strict=True)(leaf(2, 3, 32, 16)).sum().backward()
        distfuse.jit(look_up, strict=True)(data(1000, 16), indices(1000, 8), data(8, 64))
        distfuse.jit(head, strict=True)(leaf(8, 16), data(100, 16), indices(100, 8))
    summary = report(capsys, tmp_path, "--json")
    scores = 2 * 3 * 32 * 32 * 16  # One product, of which a causal mask leaves half.
    flops = {"attention": 2 * scores, "attention_backward": 5 * scores, "linear_cross_entropy": 2 * 2 * 8 * 16 * 100}
    assert {name: rows_of(summary, name=name)[0]["flops"] for name in flops} == flops
    (lookup,) = rows_of(summary, kind="fusion", region=look_up.__qualname__)
    assert lookup["bytes"] == 3 * 4 * 8 * 16 + 8 * 8


def test_recompiles_are_reported_and_bytes_follow_each_calls_sizes(tmp_path, capsys):
    function = distfuse.jit(lambda x: x.exp(), strict=True)
    with distfuse.profile(tmp_path) as profile:
        for length in (8, 16, 96):
            function(data(length))
            profile.step()
    summary = report(capsys, tmp_path, "--json")
    (fusion,), (rank,) = rows_of(summary, kind="fusion"), summary["ranks"]
    assert (fusion["calls"], fusion["bytes"]) == (1, pytest.approx(8 * 40))
    assert rank["compiled_while_recording"] == 2 and rank["compile_seconds"]["trace"] > 0
    (again,) = [x for x in rank["recompiles"] if x["region"] == function.__qualname__]
    assert "size mismatch" in again["why"] and "Compiling fell into the recording" in summary["findings"][0]
    assert rows_of(summary, name="compiling") and not rows_of(summary, name="aten::exp")


def test_an_error_in_the_block_leaves_a_profile_and_nothing_of_the_recorder(tmp_path):
    function = distfuse.jit(lambda x: x.cos(), strict=True)
    function(data(4))
    before, generator = {x: x.run for x in LIVING}, torch.get_rng_state()
    with pytest.raises(KeyError), distfuse.profile(tmp_path):
        function(torch.ones(4, device=DEVICE))
        raise KeyError
    assert [path.name for path in tmp_path.iterdir()] == ["rank-0.json"]
    assert {x: x.run for x in before} == before and not OBSERVERS and not cuda_graph.WRAPPERS
    assert torch.equal(generator, torch.get_rng_state())


def test_a_second_profiler_and_an_unwritable_directory_are_refused_before_the_work(tmp_path):
    for other in (torch.profiler.profile(), distfuse.profile(tmp_path)):
        with other, pytest.raises(RuntimeError, match="stop it first"):
            distfuse.profile(tmp_path).__enter__()
    with pytest.raises(OSError, match="name a writable directory"):
        distfuse.profile(tmp_path / "rank-0.json").__enter__()


PROGRAM = """
import sys, torch, distfuse
from distfuse import DataType, FusionDefinition
with FusionDefinition() as fd:
    fd.add_output(fd.ops.exp(fd.define_tensor([-1], [True], DataType.Float)))
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
for step in range(1, int(sys.argv[1]) + 1):
    fd.execute([torch.ones(100 * step, device=sys.argv[2])])
    optimizer.step()
"""


@pytest.mark.parametrize(("steps", "recorded"), [(13, [9, 10, 11]), (10, [9, 10]), (8, [])])
def test_the_variable_skips_warm_up_and_records_what_there_is_of_three_steps(tmp_path, capsys, steps, recorded):
    environment = os.environ | {"DISTFUSE_PROFILE": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [forking.PYTHON, "-c", PROGRAM, str(steps), DEVICE]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert ("recorded nothing" if not recorded else "distfuse report") in done.stderr
    if recorded:
        summary = report(capsys, tmp_path, "--json")
        assert summary["ranks"][0]["steps"] == len(recorded)
        (profile,) = files.read(tmp_path).profiles
        assert max(start + duration for *_, start, duration in profile.spans) <= profile.step_ends[-1]
        assert rows_of(summary, kind="fusion")[0]["bytes"] == pytest.approx(800 * sum(recorded) / len(recorded))


@pytest.mark.skipif(DEVICE == "cpu", reason="CUDA graphs need a GPU")
def test_replayed_graphs_give_the_rows_that_launches_do(tmp_path, capsys, monkeypatch):
    calls = []
    allow_replays(monkeypatch)
    for graphs in "01":
        monkeypatch.setenv("DISTFUSE_CUDA_GRAPHS", graphs)
        model = distfuse.jit(llama(torch.bfloat16), strict=True)
        for _ in range(8):
            train_step(model, tokens())
        with distfuse.profile(tmp_path / graphs):
            train_step(model, tokens())
        summary = report(capsys, tmp_path / graphs, "--json")
        assert not rows_of(summary, kind="unattributed")
        planned = [row for row in summary["rows"] if row["kind"] in ("fusion", "library") and row["device_ms"]]
        assert any(not row["host_ms"] for row in planned) == (graphs == "1")
        calls.append({row["key"]: row["calls"] for row in planned})
    assert calls[0] == calls[1]


@torch.library.custom_op("profiling_tests::dawdle", mutates_args=())
def dawdle(x: torch.Tensor) -> torch.Tensor:
    time.sleep(0.5 * (dist.get_rank() == 1))
    return x.clone()


dawdle.register_fake(torch.empty_like)


@pytest.mark.mpi
@pytest.mark.parametrize("where", ["in a plan", "before a step of DDP"])
def test_the_rank_slowed_on_purpose_is_named_and_not_those_that_wait(tmp_path, capsys, where):
    world, shared = distfuse.init(), [tmp_path]
    dist.broadcast_object_list(shared)

    def reduced(x):
        ops = torch.ops._c10d_functional
        return ops.wait_tensor(ops.all_reduce(dawdle(x.sin()), "sum", "0")).cos()

    function, model = distfuse.jit(reduced, strict=True), nn.parallel.DistributedDataParallel(distfuse.jit(Gated()))

    def step(pause):
        if where == "in a plan":
            return function(data(64))
        time.sleep(pause * (world.rank == 1))
        model(data(8, 48)).sum().backward()

    step(0)
    with distfuse.profile(shared[0]) as profile:
        for _ in range(3):
            step(0.5)
            profile.step()
    dist.barrier()
    summary = report(capsys, shared[0], "--json")
    (slow,) = summary["slow_ranks"]
    assert slow["rank"] == 1 and not summary["problems"]
    (lost,) = rows_of(summary, key=slow["loses_in"][0]["key"])
    assert lost["name"].endswith("dawdle") if where == "in a plan" and DEVICE == "cpu" else lost["kind"] == "idle"
    collective = rows_of(summary, kind="collective")[0]
    waits = collective["by_rank"]["wait_ms"]
    assert collective["name"].startswith("all_reduce") and waits.index(min(waits)) == 1
    assert ("ops.all_reduce(" in collective["source"]) == (where == "in a plan")
