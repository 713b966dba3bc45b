"""Under ep, a block is one graph, and the blocks run as one step. Each rank has its own batch, and so its own ways."""

import copy
import json

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.capture import routed_experts
from distfuse.command import main
from distfuse.compile.runtime import cuda_graph
from distfuse.internals.distributed_api import local_tensor
from distfuse.mesh.axes import TALLY, sharing_a_batch
from tests.mesh.test_ep import EP, FAMILIES, ON_EXPERTS, choose_among_the_first_four
from tests.mesh.test_packed_ranks import computed_in, ragged
from tests.mesh.test_sharding import EXPERTS, VOCAB, assert_close, base_model, batch, gradients, lora_model, mesh_of
from tests.mesh.test_tp_steps import train
from tests.replaying import allow_replays
from tests.support import blocks_asking_dynamo

pytestmark = pytest.mark.mpi

WITH_OTHERS = [EP, dict(dp=2, ep=2), dict(ep=2, cp=2), dict(ep=2, tp=2)]


def pair(alone=None, sizes=EP, checkpointing=False, **options):
    alone = alone or lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    model = copy.deepcopy(alone)
    if checkpointing:
        model.gradient_checkpointing_enable()
    return alone, distfuse.jit(distfuse.shard(model, mesh_of(sizes)), **dict(strict=True) | options)


def layers_of(model):
    return model.base_model.model.model.layers


def is_a_step(model):
    explained = distfuse.explain(model)
    whole = any("step" in graph.stages for graph in explained.graphs)
    return whole and not explained.graph_breaks and not any("one by one" in note for note in explained.outside)


def train_on(shares, alone, model, world):
    """There is a batch for each rank of ep and dp."""
    for share in shares:
        (alone(**share).loss / len(shares)).backward()
    model(**shares[world.rank * len(shares) // world.size]).loss.backward()
    assert_close(gradients(model), gradients(alone))
    for each in (alone, model):
        torch.optim.SGD(each.parameters(), 0.1).step()
        each.zero_grad()


@pytest.mark.long(but=["ep-False"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("sizes", WITH_OTHERS, ids="+".join)
def test_a_replayed_step_routes_anew_and_meets_ranks_that_do_not_replay(sizes, checkpointing, world, monkeypatch):
    mesh, replayed = mesh_of(sizes), allow_replays(monkeypatch, op_by_op=True)
    monkeypatch.setattr(cuda_graph, "has_memory_to_spare", lambda _: world.rank == 0)
    alone, model = pair(sizes=sizes, checkpointing=checkpointing)
    train(alone, model, range(6), mesh)
    asking, before, loads = blocks_asking_dynamo(monkeypatch), len(replayed), set()
    for step in range(6, 9):
        rows = TALLY["expert_rows"]
        train(alone, model, [step], mesh)
        loads.add(TALLY["expert_rows"] - rows)
    assert (len(replayed) - before >= 6, len(asking)) == (world.rank == 0, 3)
    assert len(loads) > 1 and is_a_step(model)
    assert not any(kept.saved for kept in routed_experts._replayed.values())


@pytest.mark.long
def test_a_replay_takes_a_rank_without_rows_two_calls_in_flight_and_a_retained_graph(world, monkeypatch):
    mesh, replayed = mesh_of(EP), allow_replays(monkeypatch, op_by_op=True)
    alone, model = pair()
    train(alone, model, range(6), mesh)
    for each in (alone, model):
        choose_among_the_first_four(local_tensor(layers_of(each)[1].mlp.gate.weight))
    before = len(replayed)
    for step in range(6, 10):
        for each, own in ((alone, None), (model, mesh)):
            loss = each(**batch(step, own)).loss + 2 * each(**batch(step + 10, own)).loss
            if step % 2:
                loss.backward(retain_graph=True)
            loss.backward()
        assert_close(gradients(model), gradients(alone))
    assert len(replayed) - before >= 8


@pytest.mark.long
def test_a_replayed_forward_under_checkpointing_keeps_nothing_of_the_experts(monkeypatch):
    mesh, replayed = mesh_of(EP), allow_replays(monkeypatch, op_by_op=True)
    alone, model = pair(checkpointing=True)
    train(alone, model, range(6), mesh)
    before, loss = len(replayed), model(**batch(0, mesh)).loss
    assert len(replayed) > before and not any(kept.saved for kept in routed_experts._replayed.values())
    loss.backward()


@pytest.mark.long
@pytest.mark.parametrize("family", FAMILIES)
def test_each_layout_of_experts_runs_in_a_step_under_autocast_too(family, world):
    mesh = mesh_of(EP)
    for alone in (base_model(family, **FAMILIES[family]).to(world.device), lora_model(family, **FAMILIES[family])):
        alone, model = pair(alone)
        with torch.no_grad():
            assert_close(model(**batch(0, mesh)).logits.clone(), alone(**batch(0, mesh)).logits)
            with torch.autocast(world.device.type, torch.bfloat16):
                got, want = (each(**batch(0, mesh)).loss for each in (model, alone))
        torch.testing.assert_close(got, want, rtol=0, atol=0.02)
        train(alone, model, range(3), mesh)
        assert is_a_step(model)


@pytest.mark.long
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("other", ["block by block", "eager"])
def test_a_rank_in_a_step_meets_one_that_is_not(other, checkpointing, world, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.replicas.BUCKET_BYTES", 1)
    mesh, alone = mesh_of(EP), lora_model("qwen3_moe", **EXPERTS)
    model = copy.deepcopy(alone)
    if checkpointing:
        model.gradient_checkpointing_enable()
    distfuse.shard(model, mesh)
    if world.rank:
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    if not world.rank or other != "eager":
        distfuse.jit(model, strict=True)
    train(alone, model, range(4), mesh)
    assert (world.rank and other == "eager") or is_a_step(model) == (world.rank == 0)


@pytest.mark.long
@pytest.mark.parametrize("trained", ["adapters", "all"])
def test_large_adapters_leave_it_a_step_if_the_experts_are_much_larger(trained, world, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.placement.MOST_LASTING_BYTES", 0)
    wide = EXPERTS | dict(moe_intermediate_size=128)
    alone = lora_model("qwen3_moe", ON_EXPERTS, **wide) if trained == "adapters" else base_model("qwen3_moe", **wide)
    alone, model = pair(alone.to(world.device))
    train(alone, model, range(2), mesh_of(EP))
    assert is_a_step(model) == (trained == "adapters")


@pytest.mark.long
@pytest.mark.parametrize("first", [2, 64])
def test_a_call_in_flight_keeps_its_experts_plan_when_a_longer_one_gets_another(first):
    alone, model = pair()
    ids = torch.randint(3, VOCAB, (8, 200), generator=torch.Generator().manual_seed(0)).to(alone.device)
    for each in (alone, model):
        sum(each(input_ids=x, labels=x).loss for x in (ids[:1, :first].clone(), ids)).backward()
    assert_close(gradients(model), gradients(alone))


@pytest.mark.long
def test_verifying_checks_the_rewrites_of_a_block_with_split_experts(monkeypatch, recwarn):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    (alone, model), unchecked = pair(), []
    for each in (distfuse.jit(alone), model):  # Some releases' own grouped product cannot be traced on a CPU.
        recwarn.clear()
        each(**batch(0)).loss.backward()
        unchecked.append(any("did not check" in str(x.message) for x in recwarn))
    assert unchecked[1] == unchecked[0]
    assert_close(gradients(model), gradients(alone))


def test_ranks_that_have_come_to_different_layers_raise(world):
    model = distfuse.shard(lora_model("qwen3_moe", **EXPERTS), mesh_of(EP))
    if world.rank == 0:
        del layers_of(model)[0]
    with pytest.raises(RuntimeError, match=r"different layers of experts: \[1, 0"):
        model(**batch(0))


@pytest.mark.long
@pytest.mark.parametrize("way", ["a loop", "a branch on the rows", "a checkpoint"])
def test_experts_that_cannot_be_in_their_blocks_graph_are_compiled_by_themselves(way, monkeypatch):
    alone = lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    block = layers_of(alone)[0].mlp
    experts, forward = type(block.experts.get_base_layer()), type(block).forward
    plain = experts.forward
    if way == "a loop":
        alone.set_experts_implementation("eager")
    elif way == "a branch on the rows":
        monkeypatch.setattr(experts, "forward", lambda self, x, n, w: plain(self, x, n, w) if len(x) < 999 else 0 * x)
    else:
        monkeypatch.setattr(type(block), "forward", lambda *args: checkpoint(forward, *args, use_reentrant=False))
    alone, model = pair(alone, strict=way == "a branch on the rows")
    train(alone, model, range(3), mesh_of(EP))
    explained = distfuse.explain(model)
    assert explained.graph_breaks and any("one by one" in note for note in explained.outside)
    assert any("attention" in graph.stages["forward"] for graph in explained.graphs)


@pytest.mark.long
def test_a_block_whose_experts_draw_random_numbers_runs_eagerly(monkeypatch):
    """Recomputing them would draw others."""
    alone = lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    experts = type(layers_of(alone)[0].mlp.experts.get_base_layer())
    plain = experts.forward
    monkeypatch.setattr(experts, "forward", lambda self, x, n, w: plain(self, x, n, w) * (torch.rand_like(x) < 2))
    alone, model = pair(alone, strict=False)
    with pytest.warns(distfuse.FallbackWarning, match="draw random numbers"):
        train(alone, model, range(2), mesh_of(EP))


@pytest.mark.long
def test_the_profile_of_a_replay_has_the_experts_load_and_their_kernels(folder, world, capsys, monkeypatch):
    mesh, replayed, (alone, model) = mesh_of(EP), allow_replays(monkeypatch, op_by_op=True), pair()
    train(alone, model, range(6), mesh)
    before, inputs = len(replayed), batch(0, mesh)
    with distfuse.profile(folder):
        model(**inputs).loss.backward()
    torch.distributed.barrier()
    capsys.readouterr()
    main(["report", str(folder), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert len(replayed) > before
    assert sum(rank["expert_rows"] for rank in report["ranks"]) == 2 * 32 * 2  # Layers, tokens and choices.
    names = {row["name"] for row in report["rows"] if row["region"].startswith("the experts of")}
    assert {"grouped_matmul", "grouped_outer"} <= names
    assert not [row for row in report["rows"] if row["kind"] == "unattributed"]


@pytest.mark.long
def test_what_the_experts_save_may_be_offloaded(world):
    mesh, (alone, model) = mesh_of(EP), pair()
    alone(**batch(0)).loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (x.device, x.cpu().clone()), lambda x: x[1].to(x[0])):
        loss = model(**batch(0, mesh)).loss
    loss.backward()
    assert_close(gradients(model), gradients(alone))


@pytest.mark.long
@pytest.mark.parametrize("sizes", WITH_OTHERS, ids="+".join)
def test_each_rank_skips_its_own_padding_if_told_so_and_may_have_none(sizes, world, monkeypatch):
    monkeypatch.setattr("distfuse.capture.packing.ladder.MOST_RUNGS", 3)
    replayed, (alone, model) = allow_replays(monkeypatch, op_by_op=True), pair(sizes=sizes, padding="skip")
    count = world.size // sharing_a_batch(dict(zip(mesh_of(sizes).mesh_dim_names, mesh_of(sizes).shape)))
    for step in range(9):
        shares = [ragged(70 + step, 20 + 9 * n, 9, 25) for n in range(count - 1)] + [ragged(40, 40, 40, 40)]
        computed = computed_in(model, lambda shares=shares: train_on(shares, alone, model, world))
        assert world.rank > 0 or computed <= 192
    assert replayed and is_a_step(model)


@pytest.mark.long
def test_one_rank_alone_may_read_its_logits_at_padding(world):
    (alone, model), inputs = pair(), ragged(70, 20, 9, 25)
    outputs = model(**inputs)
    if world.rank == 0:
        assert_close(outputs.logits.detach().clone(), alone(**inputs).logits.detach())
    outputs.loss.backward()
    assert any("pass padding='skip'" in reason for reason in distfuse.explain(model).declined)
