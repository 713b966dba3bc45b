"""Context parallelism against one process. Its pairs with other axes are in test_sharding.py too."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import distfuse
from distfuse.compile.runtime import cuda_graph
from tests.mesh.test_sharding import (
    EXPERTS,
    LATENT,
    VOCAB,
    assert_close,
    base_model,
    batch,
    collectives,
    gradients,
    lora_model,
    mesh_of,
    with_lora,
)
from tests.mesh.test_tp_steps import train
from tests.replaying import allow_replays
from tests.support import blocks_asking_dynamo

pytestmark = pytest.mark.mpi

CP, FEW = dict(cp=-1), {"target_modules": ["k_proj", "o_proj"]}


def rows_of(length, kind="whole"):
    ids = torch.randint(3, VOCAB, (2, length), generator=torch.Generator().manual_seed(length))
    inputs = {"input_ids": ids, "labels": ids.clone()}
    if kind == "padded":
        real = torch.stack([torch.arange(length) >= 3, torch.arange(length) < length // 2])
        inputs |= {"attention_mask": real.long(), "labels": ids.where(real & real.roll(1, 1), -100)}
    if kind == "packed":
        inputs["position_ids"] = (torch.arange(length) % 6).expand(2, -1)
    return {name: x.to(distfuse.init().device) for name, x in inputs.items()}


def assert_same_steps(alone, model, batches):
    for inputs in batches:
        want, got = (each(**inputs).loss for each in (alone, model))
        (want + got).backward()
        assert_close((got, gradients(model)), (want, gradients(alone)))


def pair(model, sizes=CP):
    return copy.deepcopy(model), distfuse.shard(model, mesh_of(sizes))


FAMILIES = {
    "one head of keys": ("llama", dict(num_key_value_heads=1)),
    "three heads": ("llama", dict(hidden_size=24, num_attention_heads=3, num_key_value_heads=3)),
    "six heads in three groups": ("llama", dict(hidden_size=24, num_attention_heads=6, num_key_value_heads=3)),
    "windows and a soft cap": ("gemma2", dict(head_dim=8, sliding_window=4, attn_logit_softcapping=0.01)),
    "sinks": (
        "gpt_oss",
        dict(head_dim=8, intermediate_size=32, sliding_window=4, num_local_experts=8),
    ),
    "latent attention": ("deepseek_v2", LATENT | dict(v_head_dim=8)),
    "learned positions": ("gpt2", dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.long(but=["six*"])
def test_any_heads_length_and_mask_give_the_gradients_of_all_weights(name, world):
    family, settings = FAMILIES[name]
    model = base_model(family, initializer_range=0.1, **settings).to(world.device)
    if family in ("gemma2", "gpt_oss"):
        model.set_attn_implementation("eager")
    assert_same_steps(*pair(model), [rows_of(13), rows_of(2), rows_of(16, "padded"), rows_of(11, "packed")])


@pytest.mark.parametrize("sizes", [CP, dict(fsdp=-1, cp=2), dict(cp=2, tp=-1)], ids="+".join)
@pytest.mark.long
def test_compiled_blocks_exchange_inside_their_graph_and_new_lengths_compile_nothing(sizes):
    alone, model = pair(lora_model(lora=FEW, num_key_value_heads=2), sizes)
    model.gradient_checkpointing_enable()
    assert_same_steps(alone, distfuse.jit(model, strict=True), [rows_of(n, "padded") for n in (21, 33)])
    compiled = distfuse.explain(model).compilations
    assert_same_steps(alone, model, [rows_of(n, "padded") for n in (41, 47)])
    explained = distfuse.explain(model)
    assert (explained.compilations, explained.fallbacks, explained.graph_breaks) == (compiled, [], [])


def steps_of(model):
    explained = distfuse.explain(model)
    assert not [note for note in explained.outside if "one by one" in note]
    return [graph for graph in explained.graphs if "step" in graph.stages]


@pytest.mark.long
@pytest.mark.parametrize("sizes", [CP, dict(dp=2, cp=2), dict(cp=2, tp=2)], ids="+".join)
def test_a_rank_that_replays_a_step_exchanges_as_one_that_does_not(sizes, world, monkeypatch):
    mesh, replayed = mesh_of(sizes), allow_replays(monkeypatch, op_by_op=True)
    monkeypatch.setattr(cuda_graph, "has_memory_to_spare", lambda _: world.rank == 0)
    alone, model = pair(lora_model(lora=FEW), sizes)
    early = train(alone, distfuse.jit(model, strict=True), range(6), mesh)
    asking, before = blocks_asking_dynamo(monkeypatch), len(replayed)
    assert train(alone, model, [6], mesh) == early[-1:] == early[1:2]
    passes = 2 if "tp" in sizes else 4  # Of the step, and of a head that is not split.
    assert len(replayed) - before == passes * (world.rank == 0)
    assert len(asking) == 1 and len(steps_of(model)) == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["one head of keys", "windows and a soft cap"])
def test_a_step_takes_any_length_and_mask_with_the_same_graphs_on_each_rank(name, world):
    family, settings = FAMILIES[name]
    model = base_model(family, initializer_range=0.1, **settings).to(world.device)
    alone, model = pair(model)
    distfuse.jit(model, strict=True)
    assert_same_steps(alone, model, [rows_of(13), rows_of(21, "padded"), rows_of(9, "padded"), rows_of(2)])
    before, counts = distfuse.explain(model), [None] * world.size
    assert_same_steps(alone, model, [rows_of(37, "padded")])
    after = distfuse.explain(model)
    assert after.tokens_computed - before.tokens_computed == 2 * -(-37 // world.size)
    assert (after.compilations, after.fallbacks) == (before.compilations, [])
    dist.all_gather_object(counts, len(steps_of(model)))
    assert len(set(counts)) == 1 and counts[0]


@pytest.mark.long
def test_a_block_holds_only_its_ranks_tokens_and_exchanges_twice_each_way(world):
    model, seen = distfuse.shard(lora_model(lora=FEW), mesh_of(CP)), []
    model(**rows_of(16))
    model.base_model.model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape))
    with collectives() as calls:
        model(**rows_of(16)).loss.backward()
    assert seen == [(2, 16 // world.size, 32)]
    assert [call.op for call in calls].count("all_to_all") == 2 * 4


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.long
def test_ranks_share_the_rows_of_a_cross_entropy(reduction, world):
    alone, model = pair(base_model(num_hidden_layers=1).to(world.device))
    distfuse.jit(model, strict=True)
    ids, losses = rows_of(7)["input_ids"][:1], []
    options = dict(reduction=reduction, weight=torch.linspace(1, 2, VOCAB).to(ids.device), ignore_index=int(ids[0, 0]))
    with collectives() as calls:
        for each in (alone, model):
            losses.append(F.cross_entropy(each(ids).logits[0], ids[0], **options))
            losses[-1].square().sum().backward()
    torch.testing.assert_close((losses[1], gradients(model)), (losses[0], gradients(alone)), rtol=1e-3, atol=1e-3)
    assert distfuse.explain(model).tokens_computed == -(-7 // world.size)
    assert any("cross-entropy" in call.detail for call in calls)


@pytest.mark.long
def test_embeddings_that_are_passed_in_get_their_own_gradient(world):
    given = [torch.linspace(-1, 1, 9 * 32, device=world.device).view(1, 9, 32).requires_grad_() for _ in range(2)]
    for each, x in zip(pair(lora_model(lora=FEW)), given):
        each(inputs_embeds=x, labels=rows_of(9)["labels"][:1]).loss.backward()
    assert_close(given[1].grad, given[0].grad)


@pytest.mark.long
def test_dropout_differs_between_the_ranks_tokens(world):
    model, kept = distfuse.shard(lora_model(lora=FEW | {"lora_dropout": 0.5}), mesh_of(CP)), []
    loss = model(**rows_of(16)).loss
    dropout = model.base_model.model.model.layers[0].self_attn.k_proj.lora_dropout.default
    dropout.register_forward_hook(lambda _, args, out: kept.append((out != 0).cpu()))
    model(**rows_of(16))
    everyone = [None] * world.size
    dist.all_gather_object(everyone, (loss.item(), kept[0]))
    assert everyone[0][0] == everyone[1][0]
    assert 0.35 < (everyone[0][1] != everyone[1][1]).float().mean() < 0.65


@pytest.mark.long
def test_generation_runs_whole_on_each_rank():
    alone, model = (each.eval() for each in pair(lora_model(lora=FEW)))
    options = dict(input_ids=rows_of(5)["input_ids"], max_new_tokens=3, do_sample=False, use_cache=True)
    assert torch.equal(model.generate(**options), alone.generate(**options))


class Mixing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.taps = how, nn.Parameter(torch.ones(32, 1, 4), requires_grad=False)

    def forward(self, x):
        if self.how == "cumsum":
            return x.cumsum(1)
        if self.how == "conv1d":
            return F.conv1d(x.transpose(1, 2), self.taps, padding=3, groups=32)[..., : x.shape[1]].transpose(1, 2)
        if self.how == "attention":
            return F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]
        return x * torch.arange(x.shape[1], device=x.device)[:, None]


@pytest.mark.parametrize("how", ["cumsum", "conv1d", "attention", "arange", "arange in a step"])
@pytest.mark.long(but=["cumsum"])
def test_a_layer_that_mixes_tokens_in_another_way_is_refused_by_name(how, world):
    model = base_model(num_hidden_layers=1).to(world.device)
    model.model.layers[0].mlp = Mixing(how)
    distfuse.shard(model, mesh_of(CP))
    if how.endswith("in a step"):
        model, how = distfuse.jit(model), "arange"
    with pytest.raises(ValueError, match=rf"cp cannot split the tokens of model.layers.0: .*test_cp.py.*{how}"):
        model(**batch(0))


@pytest.mark.long
def test_what_cp_cannot_do_is_refused(world):
    hybrid = base_model("lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(ValueError, match=r"cannot split model.layers.0.conv.conv, a Conv1d"):
        distfuse.shard(hybrid, mesh_of(CP))
    with pytest.raises(ValueError, match="causal attention"):
        distfuse.shard(transformers.BertModel(transformers.BertConfig(hidden_size=24, vocab_size=9)), mesh_of(CP))
    model = distfuse.shard(with_lora(base_model("qwen3_moe", attention_dropout=0.1, **EXPERTS)), mesh_of(CP)).train()
    with pytest.raises(ValueError, match="different inputs"):
        model(**batch(world.rank))
    for name in ("output_hidden_states", "output_router_logits"):
        with pytest.raises(ValueError, match=name):
            model(**batch(0), **{name: True})
    with pytest.raises(ValueError, match="attention_dropout=0"):
        model(**batch(0))


@pytest.mark.long
@pytest.mark.parametrize("how", ["reentrant", "budget"])
def test_blocks_recompute_their_own_tokens(how, monkeypatch):
    monkeypatch.setattr("distfuse.hf.budget.limit_memory", lambda *_: None)
    alone, model = pair(lora_model(lora=FEW, num_hidden_layers=6))
    if how == "reentrant":
        model.gradient_checkpointing_enable(dict(use_reentrant=True))
    else:
        with pytest.raises(ValueError, match="at least") as refusal:
            distfuse.jit(model, memory="10KiB")(**rows_of(13))
        distfuse.jit(model, strict=True, memory=re.search(r"at least (.*?iB)", str(refusal.value))[1])
    assert_same_steps(alone, model, [rows_of(13)])
    assert how == "reentrant" or "recompute" in distfuse.explain(model).memory[1]
