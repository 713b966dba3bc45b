"""Under tp, the blocks run as one step, whose CUDA graphs are cut at its collectives."""

import re

import pytest
import torch

import distfuse
from distfuse.capture.log import LOG
from distfuse.compile.ir import Value
from distfuse.compile.runtime import cuda_graph
from distfuse.mesh.placement import whole
from tests.mesh.test_sharding import assert_close, batch, collectives, gradients, lora_model, mesh_of
from tests.replaying import allow_replays
from tests.support import blocks_asking_dynamo

pytestmark = pytest.mark.mpi

FEW = {"target_modules": ["v_proj", "o_proj"]}


def train(alone, model, steps, mesh):
    """Gives each step's collectives."""
    optimizers, found = [torch.optim.SGD(each.parameters(), 0.5) for each in (alone, model)], []
    for step in steps:
        alone(**batch(step)).loss.backward()
        with collectives() as calls:
            model(**batch(step, mesh)).loss.backward()
        assert_close(gradients(model), gradients(alone))
        found.append([(call.op, call.numel, call.mark) for call in calls])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return found


@pytest.mark.long(but=["tp"])
@pytest.mark.parametrize("sizes", [dict(tp=-1), dict(dp=2, tp=2)], ids="+".join)
def test_a_rank_that_replays_runs_the_same_collectives_as_one_that_does_not(sizes, world, monkeypatch):
    mesh, replayed = mesh_of(sizes), allow_replays(monkeypatch, op_by_op=True)
    monkeypatch.setattr(cuda_graph, "has_memory_to_spare", lambda _: world.rank == 0)
    alone, model = lora_model(lora=FEW), distfuse.jit(distfuse.shard(lora_model(lora=FEW), mesh), strict=True)
    early = train(alone, model, range(6), mesh)
    asking, before = blocks_asking_dynamo(monkeypatch), len(replayed)
    assert train(alone, model, [6], mesh) == early[-1:] == early[1:2]
    assert len(replayed) - before == 2 * (world.rank == 0)
    assert len(asking) == 1


@pytest.mark.long
def test_a_bound_step_notices_what_changes_in_a_block():
    mesh = mesh_of(dict(tp=-1))
    alone, model = lora_model(lora=FEW), distfuse.jit(distfuse.shard(lora_model(lora=FEW), mesh), strict=True)
    train(alone, model, range(7), mesh)
    with torch.no_grad():
        assert_close(model(**batch(0)).loss, alone(**batch(0)).loss)
    train(alone, model, [7], mesh)
    for each in (alone, model):
        each.base_model.model.model.layers[1].self_attn.v_proj.lora_A.default.weight.requires_grad_(False)
    train(alone, model, range(8, 14), mesh)
    for each in (alone, model):
        layer = each.base_model.model.model.layers[0].mlp.up_proj
        layer.weight = torch.nn.Parameter(2 * layer.weight, requires_grad=False)
    train(alone, model, [14], mesh)
    adapters = [[x for x in each.parameters() if x.requires_grad] for each in (alone, model)]
    want, got = (torch.autograd.grad(each(**batch(9)).loss, own) for each, own in zip((alone, model), adapters))
    assert_close(list(map(whole, got)), list(want))


def forward_calls(model):
    """Of its last block graph, in the order in which they run: S starts a collective, W waits, P is a product."""
    plans = [graph.program.forward for each in vars(model)[LOG].compilations for graph in each.graphs]
    steps = [plan.schedule.steps for plan in plans if "= attention(" in plan.schedule.graph.text()][-1]
    calls = [x for x in steps if isinstance(x, Value)]
    return "".join(
        "S" if "label" in x.attrs else "W" if "wait" in x.attrs.get("target", "") else "P" * (x.op == "matmul")
        for x in calls
    )


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.long(but=["0.0"])
def test_a_large_sum_goes_in_halves_of_which_one_is_computed_while_the_other_travels(dropout, monkeypatch):
    mesh, lora = mesh_of(dict(tp=-1)), dict(target_modules=["o_proj", "up_proj"], lora_dropout=dropout)
    inputs, found = {name: x[:3, :7].contiguous() for name, x in batch(0).items()}, []
    for least in (None, 1) if dropout else (1,):  # Compiled dropout draws other masks than eager's.
        monkeypatch.setattr("distfuse.mesh.collectives.HALVED_BYTES", least or 2**30)
        model = distfuse.jit(distfuse.shard(lora_model(lora=lora), mesh), strict=True)
        torch.manual_seed(1)
        with collectives() as calls:
            model(**inputs).loss.backward()
        found.append(gradients(model))
    alone = lora_model(lora=lora)
    alone(**inputs).loss.backward()
    assert_close(found[-1], found[0] if dropout else gradients(alone))
    assert [call.numel for call in calls if call.numel in (10 * 32, 11 * 32)] == [10 * 32, 11 * 32] * 4
    assert re.fullmatch("P+SP+SWP+SP*WP+SWW", forward_calls(model))


@pytest.mark.long
@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 3)], ids=str)
def test_halves_of_one_token_or_none_are_summed_as_without_jit(shape, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.collectives.HALVED_BYTES", 1)
    allow_replays(monkeypatch, op_by_op=True)
    ids, found = batch(0)["input_ids"][: shape[0], : shape[1]].contiguous(), []
    eager, model = (distfuse.shard(lora_model(lora=FEW), mesh_of(dict(tp=-1))) for _ in range(2))
    for each in (eager, distfuse.jit(model, strict=True)):
        for _ in range(6):  # Enough for a replay.
            with collectives() as calls:
                logits = each(ids).logits.clone()
            logits.square().mean().backward()
        found.append((logits, gradients(each), [call.numel for call in calls if call.op == "all_reduce"]))
    assert_close(found[1], found[0])
    assert found[1][2][-2:] == [32 * (ids.numel() // 2), 32 * -(-ids.numel() // 2)]


@pytest.mark.long
def test_a_rank_that_runs_eagerly_sums_the_same_halves_as_a_compiled_one(world, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.collectives.HALVED_BYTES", 1)
    alone, model = lora_model(lora=FEW), distfuse.shard(lora_model(lora=FEW), mesh_of(dict(tp=-1)))
    model.get_input_embeddings().register_forward_hook(lambda *_: None)  # So it runs block by block.
    with torch.no_grad():
        assert_close((distfuse.jit(model) if world.rank else model)(**batch(0)).loss, alone(**batch(0)).loss)
