"""Under tp, the blocks run as one step, whose CUDA graphs are cut at its collectives."""

import pytest
import torch

import distfuse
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
