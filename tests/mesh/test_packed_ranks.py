"""The ranks of tp and cp pack their common batch alike."""

import copy

import pytest
import torch
import torch.distributed as dist

import distfuse
from distfuse.capture.log import LOG
from distfuse.compile.runtime import cuda_graph
from distfuse.internals import distributed_api
from tests.mesh.test_cp import FAMILIES, assert_same_steps, pair
from tests.mesh.test_sharding import VOCAB, assert_close, base_model, collectives, gradients, lora_model, mesh_of
from tests.replaying import allow_replays

pytestmark = pytest.mark.mpi

FEW = {"target_modules": ["k_proj", "o_proj"]}
SHARING = [dict(tp=-1), dict(cp=-1), dict(cp=2, tp=2)]
sharing = pytest.mark.parametrize("sizes", SHARING, ids="+".join)


def ragged(*lengths, prefix=0):
    """Odd rows are padded on the left."""
    ids = torch.randint(3, VOCAB, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(sum(lengths)))
    ids[:, :prefix] = ids[0, :prefix]
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real[1::2] = real[1::2] if prefix else real[1::2].flip(1)
    inputs = dict(input_ids=ids, attention_mask=real.long(), labels=ids.where(real & real.roll(1, 1), -100))
    return {name: x.to(distfuse.init().device) for name, x in inputs.items()}


def computed_in(model, run):
    before = distfuse.explain(model).tokens_computed
    run()
    return distfuse.explain(model).tokens_computed - before


@sharing
@pytest.mark.long(but=["tp"])
def test_padding_and_shared_prompts_are_skipped(sizes):
    alone, model = pair(lora_model(lora=FEW), sizes)
    distfuse.jit(model, strict=True)
    parts = mesh_of(sizes)["cp"].size() if "cp" in sizes else 1
    for inputs in (ragged(70, 20, 9, 25), ragged(80, 60, 55, 50, prefix=40)):
        assert computed_in(model, lambda inputs=inputs: assert_same_steps(alone, model, [inputs])) == 128 // parts
    assert not distfuse.explain(model).declined


@pytest.mark.long
@pytest.mark.parametrize("name", FAMILIES)
def test_cp_splits_a_packed_row_if_it_divides_the_heads(name, world):
    family, settings = FAMILIES[name]
    alone, model = pair(base_model(family, initializer_range=0.1, **settings).to(world.device))
    distfuse.jit(model, strict=True)
    inputs = ragged(70, 70, 9, 70, 12, 70, 5)  # The short ones are padded on the right.
    computed = computed_in(model, lambda: assert_same_steps(alone, model, [inputs]))
    if alone.config.num_attention_heads % world.size:
        assert computed == 7 * -(-70 // world.size)
        assert any("does not divide its" in reason for reason in distfuse.explain(model).declined)
    else:
        assert computed == {2: 160, 4: 96}[world.size], distfuse.explain(model).declined


@pytest.mark.long
@sharing
def test_a_rank_that_replays_packs_to_the_same_lengths_as_one_that_does_not(sizes, world, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.collectives.HALVED_BYTES", 1)
    monkeypatch.setattr("distfuse.capture.packing.ladder.MOST_RUNGS", 3)
    replayed = allow_replays(monkeypatch, op_by_op=True)
    monkeypatch.setattr(cuda_graph, "has_memory_to_spare", lambda _: world.rank == 0)
    alone, model = pair(lora_model(lora=FEW), sizes)
    distfuse.jit(model, strict=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (alone, model)]
    for step in range(9):
        before = len(replayed)
        assert_same_steps(alone, model, [ragged(100 + step, 20 + 25 * (step % 3), 9, 25)])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (len(replayed) > before) == (world.rank == 0)


@pytest.mark.long
@sharing
def test_logits_are_right_at_padding_also_after_an_optimizers_step(sizes):
    alone, model = pair(lora_model(lora=FEW if "tp" in sizes else {"target_modules": ["k_proj", "lm_head"]}), sizes)
    distfuse.jit(model, strict=True)
    inputs, outputs = ragged(70, 70, 9, 70, 12), []
    for each in (alone, model):
        outputs.append(each(**inputs))
        outputs[-1].loss.backward()
        torch.optim.SGD(each.parameters(), 1.0).step()
    assert distfuse.explain(model).tokens_computed <= 256
    assert_close(outputs[1].logits.clone(), outputs[0].logits)
    assert any("second pass" in reason for reason in distfuse.explain(model).declined)


@pytest.mark.long
@pytest.mark.parametrize("name", ["down_proj", "lora_B", "model.norm"])
def test_skipped_logits_are_never_computed_from_a_split_weight_that_has_changed(name):
    model = distfuse.jit(distfuse.shard(lora_model(lora=FEW), mesh_of(dict(tp=-1))), strict=True)
    outputs = model(**ragged(70, 20, 9, 25))
    model.load_state_dict({key: 1.001 * x for key, x in model.state_dict().items() if name in key}, strict=False)
    with pytest.raises(RuntimeError, match="have changed since"):
        outputs.logits.clone()


@pytest.mark.long
@sharing
def test_a_loss_that_also_reads_the_padding_has_its_gradient(sizes):
    alone, model = pair(lora_model(lora=FEW), sizes)
    for each in (alone, distfuse.jit(model, strict=True)):
        outputs = each(**ragged(70, 70, 9, 70, 12))
        (outputs.loss + outputs.logits.square().mean()).backward()
    assert distfuse.explain(model).tokens_computed <= 256
    assert_close(gradients(model), gradients(alone))


@pytest.mark.long
def test_all_ranks_of_cp_stop_packing_if_one_has_read_its_logits(world):
    alone, model = pair(lora_model(lora=FEW))
    inputs = ragged(72, 20, 9, 25)
    outputs = distfuse.jit(model, strict=True)(**inputs)
    if world.rank == 1:
        outputs.logits.tolist()
    assert computed_in(model, lambda: assert_same_steps(alone, model, [inputs])) == 4 * 72 // world.size


@pytest.mark.long
@sharing
def test_each_token_keeps_the_dropout_mask_that_it_has_in_one_process(sizes):
    alone, model = pair(lora_model(lora=dict(target_modules=["k_proj"], lora_dropout=0.3)), sizes)
    for each in (alone, model):
        torch.manual_seed(1)
        distfuse.jit(each, strict=True)(**ragged(70, 20, 9, 25)).loss.backward()
    assert distfuse.explain(model).tokens_computed <= 128
    assert_close(gradients(model), gradients(alone))


@pytest.mark.long
def test_a_block_that_sums_over_other_ranks_is_not_packed(world):
    """They need not have the same batch."""

    class Summing(torch.nn.Module):
        def forward(self, x):
            return x + distributed_api.all_reduce(x.detach(), others)

    others, model = dist.new_group().group_name, lora_model(lora=FEW)
    for layer in model.base_model.model.model.layers:
        layer.mlp = Summing()
    plan = {"*_proj": "colwise", "o_proj": "rowwise"}
    model = distfuse.jit(distfuse.shard(copy.deepcopy(model), mesh_of(dict(tp=-1)), plan=plan), strict=True)
    with collectives() as calls:
        model(**ragged(70, 20, 9, 25))
    assert not any("packed" in call.detail for call in calls)
    assert any("all_reduce" in reason for reason in distfuse.explain(model).declined)


@pytest.mark.long
@sharing
def test_a_checkpointed_step_saves_only_its_blocks_inputs_and_repeats_their_collectives(sizes, monkeypatch):
    monkeypatch.setattr("distfuse.mesh.collectives.HALVED_BYTES", 1)
    alone, model = pair(lora_model(lora={"target_modules": ["k_proj", "up_proj"]}), sizes)
    model.gradient_checkpointing_enable()
    padded = ragged(70, 20, 9, 25)
    assert_same_steps(alone, distfuse.jit(model, strict=True), [padded])
    assert distfuse.explain(model).tokens_computed <= 128
    assert_same_steps(alone, model, [{"input_ids": padded["input_ids"], "labels": padded["input_ids"]}])
    assert not [note for note in distfuse.explain(model).outside if "one by one" in note]
    programs = [graph.program for each in vars(model)[LOG].compilations for graph in each.graphs]
    assert [x.saved for x in programs if "= attention(" in x.stages["forward"]] == [0, 0]


@pytest.mark.long
@sharing
def test_a_model_that_trains_all_its_weights_and_ties_its_head_is_packed(sizes, world):
    alone, model = pair(base_model("qwen3", head_dim=8, tie_word_embeddings=True).to(world.device), sizes)
    distfuse.jit(model, strict=True)
    for _ in range(3):
        assert computed_in(model, lambda: assert_same_steps(alone, model, [ragged(70, 20, 9, 25)])) <= 128
        for each in (alone, model):
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
