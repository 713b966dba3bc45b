"""Estimates of a compiled step, against the plans of a rank that runs on torch's fake process group."""

import re

import pytest
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh

import distfuse
from distfuse.capture.budget.sizes import read_budget
from distfuse.command import main
from distfuse.estimating.compiled import CompiledStep
from distfuse.hf.sharding.apply import lay_out
from distfuse.internals import distributed_api as api
from tests.support import FEW_ADAPTERS, llama

WIDE = dict(hidden_size=256, intermediate_size=1024, num_attention_heads=4, num_key_value_heads=2)
SEVENTY = dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8)


@pytest.mark.long(but=["tp"])
@pytest.mark.parametrize("axis", ["dp", "cp", "tp"])
def test_a_rank_holds_and_sends_what_was_estimated(axis):
    model, ids = llama(torch.bfloat16, 2, device="cpu", sizes=WIDE, **FEW_ADAPTERS), torch.ones(1, 96, dtype=torch.long)
    planned, calls = distfuse.estimate(model, {axis: 2}, dict(input_ids=ids), memory="1GiB"), []
    with api.imagined_job(0, 2):
        lay_out(model, init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)), None, lambda: None, inspect_values=False)
        distfuse.jit(model, strict=True, memory="1GiB")
        stop = api.observe_collectives(calls.append)
        try:
            with torch.autocast("cpu"):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        finally:
            stop()
    got, want = (read_budget(x[1].rpartition(": ")[2]) for x in (distfuse.explain(model).memory, planned.memory_plan))
    assert got == pytest.approx(want, rel=0.1)
    assert sum(api.local_tensor(x).nbytes for x in model.parameters()) == pytest.approx(planned.parameters, rel=0.01)
    sent = sum(call.numel * call.dtype.itemsize for call in calls)
    assert sent == pytest.approx(sum(x.bytes for x in planned.collectives), rel=0.2)


@pytest.mark.long
def test_a_smaller_budget_recomputes_and_one_too_small_names_the_least():
    model = llama(torch.bfloat16, 8, device="meta", sizes=WIDE, **FEW_ADAPTERS)
    step = CompiledStep(model, dict(input_ids=torch.empty(1, 65536, dtype=torch.long, device="meta")))
    with pytest.raises(ValueError, match="at least") as refusal:
        step.on(dict(dp=1), 2**20)
    least = read_budget(re.search(r"at least (.*?iB)", str(refusal.value))[1])
    tight, roomy = (step.on(dict(dp=1), budget) for budget in (least, 2**40))
    assert 0.9 * least < tight.estimate.peak < least < roomy.estimate.peak
    assert tight.flops > roomy.flops


@pytest.mark.long
def test_the_command_lists_only_the_meshes_that_fit_and_that_the_model_takes(tmp_path, capsys):
    transformers.LlamaConfig(num_hidden_layers=20, **SEVENTY | dict(num_key_value_heads=2)).save_pretrained(tmp_path)
    assert main(["estimate", str(tmp_path), "--gpus", "4", "--memory", "24GiB", "--length", "1024"]) == 0
    table, notes = capsys.readouterr().out.split("\n\n")
    rows = {line.split()[0]: line.split() for line in table.splitlines()[1:]}
    assert "fsdp=4" in rows and not {"dp=4", "cp=4", "ep=4", "tp=4"} & rows.keys()  # Its weights take 32 GiB.
    speeds = [int(row[-1].replace(",", "")) for row in rows.values()]
    assert speeds == sorted(speeds, reverse=True) and all(8 < float(row[1]) <= 24 for row in rows.values())
    assert "Assumed" in notes


@pytest.mark.parametrize(("memory", "message"), [("80GiB", "Cannot load"), ("auto", "give a size"), ("80", "its unit")])
def test_the_command_names_what_is_wrong(tmp_path, capsys, memory, message):
    assert main(["estimate", str(tmp_path), "--memory", memory]) == 1
    assert message in capsys.readouterr().err
