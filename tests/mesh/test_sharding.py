"""Sharded models against one process. Runs on any even number of ranks; meshes of two axes need four."""

import contextlib
import copy
import functools
import json
import pickle
import re
import subprocess
from collections import Counter

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import distfuse
from distfuse.capture.heads import LazyHead
from distfuse.capture.log import CompileLog
from distfuse.hf.regions import LOG
from distfuse.internals import distributed_api
from distfuse.kernels import cross_entropy as loss_kernel
from distfuse.mesh import replicas, vocabulary
from distfuse.mesh.axes import sharing_a_batch
from distfuse.mesh.placement import whole
from tests import forking

pytestmark = pytest.mark.mpi

VOCAB = 101  # A prime: every split of it is uneven.
SIZES = dict(vocab_size=VOCAB, hidden_size=32, intermediate_size=50, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2)
LATENT = dict(first_k_dense_replace=2, kv_lora_rank=16, q_lora_rank=16, qk_nope_head_dim=8, qk_rope_head_dim=4)
MESHES = [dict(dp=-1), dict(fsdp=-1), dict(tp=-1), dict(dp=2, tp=2), dict(fsdp=2, tp=2), dict(dp=2, fsdp=2)]
MESHES += [dict(cp=-1), dict(dp=2, cp=2), dict(fsdp=2, cp=2), dict(cp=2, tp=2)]
MESHES += [dict(ep=-1), dict(dp=2, ep=2), dict(fsdp=2, ep=2), dict(ep=2, cp=2), dict(ep=2, tp=2)]
EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=16, head_dim=8)
every_mesh = pytest.mark.parametrize("sizes", MESHES, ids=lambda sizes: "+".join(sizes))
WIDEST = dict(fsdp=-1, tp=2)
BLOCKS = {"*_proj": "colwise", "o_proj": "rowwise", "down_proj": "rowwise"}


def mesh_of(sizes):
    if distfuse.init().size != 4 and -1 not in sizes.values():
        pytest.skip("needs four ranks")
    return distfuse.device_mesh(**sizes)


def base_model(family="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def with_lora(base, **lora):
    return peft.get_peft_model(base, peft.LoraConfig(**dict(r=2, target_modules="all-linear") | lora))


def with_prompt(kind=peft.PromptTuningConfig):
    return peft.get_peft_model(base_model(), kind(task_type="CAUSAL_LM", num_virtual_tokens=3))


def lora_model(family="llama", lora=None, **settings):
    model = with_lora(base_model(family, **settings), task_type="CAUSAL_LM", **lora or {})
    for name, parameter in model.named_parameters():
        if "lora_" in name or "bias" in name:  # Zeros would hide half of the gradients.
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.to(distfuse.init().device).train()


def batch(seed, mesh=None):
    ids = torch.randint(3, VOCAB, (4, 8), generator=torch.Generator().manual_seed(seed)).to(distfuse.init().device)
    if mesh is not None:
        sharing = sharing_a_batch(dict(zip(mesh.mesh_dim_names, mesh.shape)))
        ids = ids[dist.get_rank() // sharing :: mesh.size() // sharing]
    labels = ids.clone()
    labels[:, :2] = -100
    return dict(input_ids=ids, labels=labels)


def gradients(model):
    return {name: whole(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-6)


def assert_same_gradients(model, mesh, then=lambda model: model, **options):
    alone, sharded = copy.deepcopy(model), then(distfuse.shard(model, mesh, **options))
    alone(**batch(0)).loss.backward()
    sharded(**batch(0, mesh)).loss.backward()
    assert_close(gradients(sharded), gradients(alone))
    assert gradients(alone)


@contextlib.contextmanager
def collectives():
    calls = []
    stop = distributed_api.observe_collectives(calls.append)
    try:
        yield calls
    finally:
        stop()


@every_mesh
@pytest.mark.long(but=["dp", "fsdp", "tp", "ep", "*+*"])
def test_clipped_fused_adamw_with_accumulation_trains_as_one_process(sizes, folder, world):
    def train(model, mesh):
        adapters = [p for p in model.parameters() if p.requires_grad]
        optimizer, norms = torch.optim.AdamW(adapters, lr=1e-2, eps=1e-4, fused=True), []
        for step in range(2):
            with model.no_sync() if mesh else contextlib.nullcontext():
                model(**batch(step, mesh)).loss.backward()
            model(**batch(step + 10, mesh)).loss.backward()
            norms.append(whole(nn.utils.clip_grad_norm_(adapters, 0.1)))
            optimizer.step()
            optimizer.zero_grad()
        return norms

    family, settings = ("qwen3_moe", EXPERTS) if "ep" in sizes else ("llama", {})
    mesh, alone = mesh_of(sizes), lora_model(family, **settings)
    sharded = distfuse.shard(lora_model(family, **settings), mesh)
    assert_close(train(sharded, mesh), train(alone, None))
    distfuse.save(sharded, folder)
    loaded = peft.PeftModel.from_pretrained(base_model(family, **settings), folder).to(world.device)
    assert_close(peft.get_peft_model_state_dict(loaded), peft.get_peft_model_state_dict(alone))


@pytest.mark.parametrize(
    ("family", "lora", "settings"),
    [
        ("llama", dict(bias="all"), dict(attention_bias=True, mlp_bias=True)),
        ("llama", dict(target_modules=["lm_head", "embed_tokens"]), dict(tie_word_embeddings=True)),
        ("llama", dict(modules_to_save=["lm_head", "norm"]), {}),
        ("llama", dict(target_modules=["q_proj", "up_proj"], use_dora=True), {}),
        ("gemma2", {}, dict(head_dim=8, final_logit_softcapping=0.2)),
        ("phi3", {}, {}),
        ("deepseek_v2", {}, LATENT | dict(v_head_dim=8)),
    ],
)
def test_families_and_adapter_options_keep_their_gradients(family, lora, settings):
    assert_same_gradients(lora_model(family, lora, **settings), mesh_of(WIDEST))


@pytest.mark.parametrize("sizes", [WIDEST, dict(dp=-1, tp=2)], ids=["fsdp+tp", "dp+tp"])
def test_a_whole_model_with_tied_embeddings_trains_and_saves(sizes, world, folder, monkeypatch):
    monkeypatch.setattr(replicas, "BUCKET_BYTES", 4096)
    monkeypatch.setattr(vocabulary, "CHUNK_ELEMENTS", 256)
    model = base_model("qwen3", head_dim=8, tie_word_embeddings=True).to(world.device)
    want = copy.deepcopy(model).cpu().state_dict()
    assert_same_gradients(model, mesh_of(sizes))
    distfuse.save(model, folder)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict(), want)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("sizes", [WIDEST, dict(dp=-1, tp=2)], ids=["fsdp+tp", "dp+tp"])
def test_gradient_checkpointing_keeps_the_gradients(sizes, reentrant):
    model = lora_model()
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    model.enable_input_require_grads()
    assert_same_gradients(model, mesh_of(sizes))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("sizes", [dict(tp=-1), WIDEST], ids="+".join)
def test_an_inf_in_one_ranks_part_of_a_gradient_skips_the_step_on_all(sizes, fused, world):
    model = distfuse.shard(lora_model(), mesh_of(sizes))
    adapters = [p for p in model.parameters() if p.requires_grad]
    optimizer, scaler = torch.optim.AdamW(adapters, fused=fused), torch.amp.GradScaler(world.device.type, 4.0)
    before = [whole(p).clone() for p in adapters]
    scaler.scale(model(**batch(0)).loss).backward()
    if world.rank == 1:
        split = model.base_model.model.model.layers[1].mlp.up_proj.lora_B.default.weight
        distributed_api.local_tensor(split.grad)[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert all(map(torch.equal, [whole(p) for p in adapters], before))
    assert scaler.get_scale() == 2


@pytest.mark.parametrize("placement", [Replicate(), Partial()], ids=str)
def test_fused_adam_sums_a_partial_gradient_and_no_other(placement, world):
    mesh = mesh_of(dict(tp=-1))
    distfuse.shard(lora_model(), mesh)
    weight = nn.Parameter(distribute_tensor(torch.zeros(2, device=world.device), mesh, [Replicate()]))
    weight.grad = DTensor.from_local(torch.ones(2, device=world.device), mesh, [placement])
    optimizer = torch.optim.Adam([weight], betas=(0.5, 0.5), fused=True)
    optimizer.state[weight] = {"step": torch.zeros((), device=world.device)}
    optimizer.state[weight] |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    optimizer.step()
    assert (
        whole(optimizer.state[weight]["exp_avg"]).tolist() == [0.5 * (world.size if placement.is_partial() else 1)] * 2
    )


def test_a_backward_that_raises_leaves_the_parameters_in_place():
    def fail(gradient):
        raise MemoryError

    def fail_in_backward(module, args, output):
        output.register_hook(fail)

    model = distfuse.shard(lora_model(), mesh_of(dict(tp=-1)))
    before = list(map(id, model.parameters()))
    model.base_model.model.model.layers[0].mlp.register_forward_hook(fail_in_backward)
    with pytest.raises(MemoryError):
        model(**batch(0)).loss.backward()
    # A GPU's autograd thread raises first and cleans up next, before it takes other work.
    torch.ones(2, device=batch(0)["input_ids"].device, requires_grad=True).sum().backward()
    assert list(map(id, model.parameters())) == before


def test_a_plan_of_patterns_splits_a_model_that_has_none(world):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    model = transformers.GPT2LMHeadModel(config).to(world.device).eval()
    assert_same_gradients(model, mesh_of(dict(tp=-1)), plan={"h.*.mlp.c_fc": "colwise", "mlp.c_proj": "rowwise"})
    assert model.transformer.h[0].mlp.c_fc.weight.to_local().shape == (16, 64 // world.size)


def test_adapters_add_one_small_collective_to_a_block_and_logits_are_never_gathered():
    model = distfuse.shard(lora_model(num_hidden_layers=3), mesh_of(dict(tp=-1)), plan=BLOCKS)
    model(**batch(0))
    with collectives() as calls:
        model(**batch(0)).loss.backward()
    activation, factors = 4 * 8 * 32, 7 * 2 * 32
    # Two each way in a block, less the first block's input, which needs no gradient, plus the head's input.
    want = {
        ("all_reduce", activation): 3 * 4,
        ("all_reduce", factors): 3,
        ("all_gather", dist.get_world_size() * 96): 1,
    }
    assert Counter((call.op, call.numel) for call in calls) == want


@pytest.mark.parametrize("axis", ["dp", "fsdp"])
def test_no_sync_reduces_nothing(axis):
    mesh = mesh_of({axis: -1})
    model = distfuse.shard(lora_model(), mesh)
    with model.no_sync(), collectives() as calls:
        model(**batch(0, mesh)).loss.backward()
    assert {call.op for call in calls} <= {"all_gather"}


def test_all_blocks_share_one_graph_of_plain_tensors():
    graphs = []

    def backend(graph, inputs):
        graphs.append({type(tensor) for tensor in inputs})
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    mesh, alone, model = mesh_of(WIDEST), lora_model(num_hidden_layers=3), lora_model(num_hidden_layers=3)
    distfuse.shard(model, mesh, plan=BLOCKS).enable_input_require_grads()
    torch.compiler.reset()
    for block in model.base_model.model.model.layers:
        block.forward = torch.compile(block.forward, backend=backend, fullgraph=True)
    with collectives() as calls:
        model(**batch(0, mesh)).loss.backward()
    alone(**batch(0)).loss.backward()
    assert_close(gradients(model), gradients(alone))
    assert len(graphs) == 1
    assert graphs[0] <= {torch.Tensor, nn.Parameter}
    activation = batch(0, mesh)["input_ids"].numel() * 32
    assert sum(call.op == "all_reduce" and call.numel == activation for call in calls) == 3 * 4 + 1


@pytest.mark.parametrize(("sizes", "checkpoint"), [(WIDEST, False), (dict(dp=-1, tp=2), True), (dict(fsdp=-1), False)])
@pytest.mark.long(but=["sizes0-*", "sizes1-*"])
def test_jit_compiles_a_sharded_model_whole_and_one_rank_may_recompile(sizes, checkpoint, world):
    mesh, alone, model = mesh_of(sizes), lora_model(), lora_model()
    if checkpoint:
        model.gradient_checkpointing_enable()
    distfuse.jit(distfuse.shard(model, mesh), strict=True)
    for step in range(2):
        alone(**batch(step)).loss.backward()
        output = model(**batch(step, mesh))
        output.loss.backward()
        assert_close(gradients(model), gradients(alone))
        if world.rank == 1 and "tp" not in sizes:
            torch.compiler.reset()
    assert_close(output.logits + 0, alone(**batch(step, mesh)).logits)
    explained = distfuse.explain(model)
    assert explained.fusions
    assert not explained.fallbacks


@pytest.mark.long(but=["dp"])
@pytest.mark.parametrize("axis", ["dp", "fsdp", "tp"])
def test_padded_batches_train_as_one_process_whatever_each_rank_packs(axis, world):
    """The first rank's rows are long, and in one step it has nothing to skip."""
    mesh, lora = mesh_of({axis: -1}), {"target_modules": ["v_proj"]}
    alone, model = lora_model(lora=lora), distfuse.jit(distfuse.shard(lora_model(lora=lora), mesh), strict=True)
    for step in range(4):
        shares = []
        for rank in range(1 if axis == "tp" else world.size):
            ids = torch.randint(3, VOCAB, (3, 80), generator=torch.Generator().manual_seed(step + 9 * rank))
            lengths = [80, 79, 80] if (rank, step) == (0, 2) else [80, 70 // (rank + 1), 5]
            real = torch.arange(80) < torch.tensor(lengths)[:, None]
            shares.append({"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)})
        shares = [{name: x.to(world.device) for name, x in share.items()} for share in shares]
        for share in shares:
            (alone(**share).loss / len(shares)).backward()
        model(**shares[world.rank % len(shares)]).loss.backward()
        assert_close(gradients(model), gradients(alone))
    explained = distfuse.explain(model)
    assert explained.tokens_computed < explained.tokens_given if axis != "fsdp" else "padding" in explained.declined[0]


@pytest.mark.long
def test_a_budget_changes_no_gradient_under_fsdp(monkeypatch):
    monkeypatch.setattr("distfuse.hf.budget.limit_memory", lambda *_: None)
    mesh, alone = mesh_of(dict(fsdp=-1)), lora_model(num_hidden_layers=8)
    model = distfuse.jit(distfuse.shard(lora_model(num_hidden_layers=8), mesh), strict=True, memory="10KiB")
    with pytest.raises(ValueError, match="gathered weights") as refusal:
        model(**batch(0, mesh))
    least = re.search(r"at least (.*?iB)", str(refusal.value))[1]
    model = distfuse.jit(distfuse.shard(lora_model(num_hidden_layers=8), mesh), strict=True, memory=least)
    alone(**batch(0)).loss.backward()
    model(**batch(0, mesh)).loss.backward()
    assert_close(gradients(model), gradients(alone))
    assert "recompute" in distfuse.explain(model).memory[1]


def test_jit_follows_an_adapter_on_a_split_parameter():
    model = lora_model(lora=dict(target_modules=[], target_parameters=["down_proj.weight"]))
    assert_same_gradients(model, mesh_of(dict(tp=-1)), then=lambda model: distfuse.jit(model, strict=True))


def test_jit_merges_the_split_weights_that_share_an_input():
    model = lora_model(
        lora=dict(target_modules=["q_proj", "v_proj"]), head_dim=128
    )  # Narrower parts would pass for adapters.
    assert_same_gradients(model, mesh_of(dict(tp=-1)), then=distfuse.jit)
    attention = model.base_model.model.model.layers[1].self_attn
    parts = [layer.weight.to_local() for layer in (attention.q_proj, attention.k_proj, attention.v_proj)]
    starts = sorted(part.data_ptr() for part in parts)
    assert starts[2] - starts[0] == 2 * parts[0].nbytes


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


LOSSES = {
    "smoothed and weighted": lambda z, y, w: F.cross_entropy(z.flatten(0, 1), y.flatten(), w, label_smoothing=0.2),
    "shifted by hand": lambda z, y, w: F.cross_entropy(z[..., :-1, :].reshape(-1, VOCAB), y[:, 1:].flatten()),
    "per token": lambda z, y, w: F.cross_entropy(z.view(-1, VOCAB) / 3, y.flatten(), reduction="none").square().sum(),
    "one row": lambda z, y, w: F.cross_entropy(z[1].float() * 2, y[1]),
    "classes turned": lambda z, y, w: F.cross_entropy(z.transpose(1, 2), y),
    "in chunks: softmax": lambda z, y, w: (z.log_softmax(-1)[..., 5:] * w[5:]).mean(),
    "read: in place": lambda z, y, w: (z.mul_(w), F.cross_entropy(z.flatten(0, 1), y.flatten()))[1],
    "read: new data": lambda z, y, w: (setattr(z, "data", z.data / 2), F.cross_entropy(z.mT, y))[1],
    "read: new shape": lambda z, y, w: F.cross_entropy(z.transpose_(1, 2), y),
    "read: custom function": lambda z, y, w: Doubled.apply(z).square().mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_of_the_logits_is_right(name, world):
    alone, sharded = lora_model(), distfuse.shard(lora_model(), mesh_of(dict(tp=-1)))
    inputs, classes, losses = batch(0), torch.linspace(0.5, 2, VOCAB, device=world.device), []
    for model in (sharded, alone):
        with collectives() as calls:
            logits = model(inputs["input_ids"]).logits
            losses.append(LOSSES[name](logits, inputs["labels"], classes))
        losses[-1].backward()
        assert any("logits" in call.detail for call in calls) == (model is sharded and ":" in name)
        assert model is alone or (logits.note.value is not None) == name.startswith("read")
    assert_close(*losses)
    assert_close(gradients(sharded), gradients(alone))


def picked(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None]).mean()


@pytest.mark.parametrize("lora", [dict(target_modules=["lm_head"]), dict(modules_to_save=["lm_head"])], ids="".join)
@pytest.mark.long(but=["target_modules"])
def test_a_function_of_split_logits_is_compiled_and_a_whole_read_is_named(lora):
    alone, model = lora_model(lora=lora), distfuse.jit(distfuse.shard(lora_model(lora=lora), mesh_of(dict(tp=-1))))
    for each in (alone, model):
        logits = each(batch(0)["input_ids"]).logits
        picked(logits, batch(0)["labels"]).backward()
    assert logits.note.value is None and distfuse.explain(model).graphs[-1].region == "a function of the logits"
    assert_close(gradients(model), gradients(alone))
    logits.sort()
    assert any("`sort` read them" in note for note in distfuse.explain(model).declined)


@pytest.mark.parametrize("loss", [lambda z, y: F.cross_entropy(z.mT, y), picked], ids=["cross-entropy", "picked"])
@pytest.mark.parametrize("sizes", [WIDEST, dict(fsdp=-1), dict(dp=-1)], ids="+".join)
def test_data_parallelism_leaves_a_loss_outside_the_model_fused(sizes, loss):
    mesh, lora = mesh_of(sizes), dict(modules_to_save=["lm_head"])
    alone, model = lora_model(lora=lora), distfuse.shard(lora_model(lora=lora), mesh)
    head = model.get_output_embeddings().modules_to_save.default
    if "tp" not in sizes:
        head.forward = functools.partial(LazyHead(CompileLog()), head)
    for each, inputs in ((alone, batch(0)), (model, batch(0, mesh))):
        logits = each(inputs["input_ids"]).logits
        loss(logits, inputs["labels"]).backward()
    assert logits.note.value is None
    assert_close(gradients(model), gradients(alone))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gathers_the_logits_only_if_they_are_read(mode):
    lora = dict(target_modules=["lm_head"])
    alone, model = lora_model(lora=lora), distfuse.shard(lora_model(lora=lora), mesh_of(dict(tp=-1)))
    with mode(), collectives() as calls:
        got, want = model(**batch(0)), alone(**batch(0))
        assert not any("logits" in call.detail for call in calls)
        assert_close([got.loss, got.logits[:, 1:] + 0], [want.loss, want.logits[:, 1:]])
        assert sum("logits" in call.detail for call in calls) == 1


@pytest.mark.parametrize("lora", [dict(target_modules=["lm_head"]), dict(modules_to_save=["lm_head"])])
def test_the_split_loss_runs_through_the_loss_kernel(lora, world, monkeypatch):
    launches, launch = [], loss_kernel.cross_entropy
    monkeypatch.setattr(loss_kernel, "cross_entropy", lambda *args: launches.append(launch(*args)))
    monkeypatch.setattr(vocabulary, "CHUNK_ELEMENTS", 17 * (VOCAB // world.size + 1))
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "triton" if world.device.type == "cuda" else "interpreter")
    assert_same_gradients(lora_model(lora=lora), mesh_of(dict(tp=-1)))
    assert len(launches) == 4  # Two chunks, each way.


def test_logits_read_after_a_step_are_those_of_the_forward():
    mesh, lora = mesh_of(WIDEST), dict(modules_to_save=["lm_head"])
    sharded = distfuse.shard(lora_model(lora=lora), mesh)
    output = sharded(**batch(0, mesh))
    output.loss.backward()
    torch.optim.SGD([p for p in sharded.parameters() if p.requires_grad], lr=10).step()
    want = lora_model(lora=lora)(**batch(0, mesh)).logits
    assert_close(pickle.loads(pickle.dumps(output.logits)), want)
    assert_close(torch.tensor(output.logits.tolist()), want.cpu())


def test_after_a_write_to_a_split_head_copies_are_right_and_lazy_logits_raise():
    model = distfuse.shard(lora_model(), mesh_of(dict(tp=-1)))
    kept, lazy = model(**batch(0)).logits.detach().clone(), model(**batch(0)).logits
    model.get_output_embeddings().weight.data.mul_(2)
    assert_close(kept, lora_model()(**batch(0)).logits)
    with pytest.raises(RuntimeError, match="changed in place"):
        lazy.sum()


def test_generate_and_autocast_match_one_process(world):
    alone, sharded = lora_model(), distfuse.shard(lora_model(), mesh_of(WIDEST))
    options = dict(input_ids=batch(0)["input_ids"], max_new_tokens=3, min_new_tokens=3, use_cache=True)
    assert torch.equal(sharded.generate(**options), alone.generate(**options))
    with torch.autocast(world.device.type, torch.bfloat16):
        got, want = sharded(**batch(0)), alone(**batch(0))
    got.loss.backward()
    assert (got.logits.dtype, got.loss.dtype) == (want.logits.dtype, want.loss.dtype)
    torch.testing.assert_close(got.loss, want.loss, rtol=2e-3, atol=0)


def test_ranks_with_their_own_seeds_start_equal_and_drop_the_same(world):
    model = lora_model(lora=dict(lora_dropout=0.3), intermediate_size=48)
    torch.manual_seed(world.rank)
    for parameter in model.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    model.base_model.model.model.norm.register_forward_hook(lambda module, args, out: F.dropout(out, 0.5))
    distfuse.shard(model, mesh_of(dict(tp=-1)))
    torch.manual_seed(world.rank)
    mine = model.base_model.model.model(batch(0)["input_ids"]).last_hidden_state.detach()
    assert torch.equal(replicas.copy_from_first(mine.clone(), [dist.group.WORLD]), mine)


def test_dropout_on_split_activations_is_refused_in_training(world):
    mesh = mesh_of(dict(tp=-1))
    model = distfuse.shard(lora_model(attention_dropout=0.1, intermediate_size=48), mesh)
    with pytest.raises(ValueError, match=r"layers.0.self_attn.attention_dropout is 0.1, .* Set it to 0"):
        model(**batch(0))
    assert model.eval()(**batch(0)).loss.isfinite()

    layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 4), nn.Dropout(0.3))
    x = torch.ones(2, 4, device=world.device)
    distfuse.shard(layers, mesh, plan={"0": "colwise", "2": "rowwise"})
    with pytest.raises(ValueError, match=r"1 is 0\.2"):
        layers(x)
    layers[1].p = 0.0
    assert layers(x).shape == x.shape


def test_a_plans_collectives_overlap_work_and_keep_their_labels_when_one_rank_has_symbolic_sizes(world):
    layers = nn.Sequential(nn.Linear(96, 384, bias=False), nn.Linear(384, 96, bias=False))
    distfuse.shard(layers, mesh_of(dict(tp=-1)), plan={"0": "colwise", "1": "rowwise"})
    distfuse.jit(layers, strict=True)
    marks = []
    for rows in (130, 131, 132):
        with collectives() as calls:
            layers(torch.ones(rows, 96, device=world.device, requires_grad=True)).sum().backward()
        marks.append([call.mark for call in calls if call.mark])
        if world.rank == 1 and rows == 131:
            torch.compiler.reset()
    assert marks[0] == marks[1] == marks[2] and len(marks[0]) == 2
    backward = [compilation.graphs[0].program.backward for compilation in getattr(layers, LOG).compilations]
    calls = [step for plan in backward for step in plan.schedule.steps if not isinstance(step, tuple)]
    between = re.findall(r"all_reduce(.*?)wait_tensor", " ".join(call.attrs.get("target", call.op) for call in calls))
    assert between and all("matmul" in work for work in between)  # The weight's gradient.


def test_a_graph_break_on_one_rank_changes_no_label(world):
    class Inner(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            if world.rank == 0:
                print(end="")
            x = self.down(self.up(x)).detach()
            dist.all_reduce(x)
            return x

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def forward(self, x):
            return self.inner(x + 1)

    model = nn.Module()
    model.blocks = nn.ModuleList([Block()])
    distfuse.shard(model, mesh_of(dict(tp=-1)), plan={"up": "colwise", "down": "rowwise"})
    with collectives() as calls:
        distfuse.jit(model.blocks[0])(torch.ones(2, 4, device=world.device))
    assert [call.mark for call in calls] == ["`x = self.down(self.up(x)).detach()` in down", "`dist.all_reduce(x)`"]


def test_jit_takes_dtensors(world):
    def function(x, weight):
        return (x @ weight).redistribute(placements=[Replicate()]).relu()

    torch.manual_seed(0)
    mesh, wholes = (
        mesh_of(dict(tp=-1)),
        [torch.randn(s, device=world.device).requires_grad_() for s in [(3, 8), (8, 5)]],
    )
    parts = [distribute_tensor(x.detach(), mesh, [Shard(dim)]).requires_grad_() for x, dim in zip(wholes, (1, 0))]
    got, want = distfuse.jit(function, strict=True)(*parts).to_local(), (wholes[0] @ wholes[1]).relu()
    (got.sum() + want.sum()).backward()
    assert_close([got, *(whole(x.grad) for x in parts)], [want, *(x.grad for x in wholes)])


def test_dp_averages_parameters_that_only_some_ranks_use(world):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.others, self.nobody = (nn.Parameter(torch.ones(2)) for _ in range(3))

        def forward(self):
            return (self.others if world.rank else self.first).sum()

    model = distfuse.shard(Branches(), mesh_of(dict(dp=-1)))
    model().backward()
    assert [model.first.grad[0], model.others.grad[0]] == [1 / world.size, 1 - 1 / world.size]
    assert model.nobody.grad is None


@pytest.mark.parametrize("tied", [False, True])
def test_a_meta_model_loads_straight_into_shards(tied, folder, world):
    mesh, alone = mesh_of(WIDEST), base_model(tie_word_embeddings=tied)
    if world.rank == 0:
        alone.save_pretrained(folder, max_shard_size="20KB")
    dist.barrier()
    with torch.device("meta"):
        model = with_lora(base_model(tie_word_embeddings=tied))
    distfuse.shard(model, mesh, weights=folder)
    output = model(**batch(0))
    output.loss.backward()
    assert_close(output.logits, alone.to(world.device)(**batch(0)).logits)
    assert all(gradient.any() for name, gradient in gradients(model).items() if "lora_B" in name)
    distfuse.save(model, folder / "adapter")
    assert len(load_file(folder / "adapter" / "adapter_model.safetensors")) == 2 * 7 * 2
    with torch.device("meta"):
        deeper = base_model(num_hidden_layers=3, tie_word_embeddings=tied)
    with pytest.raises(ValueError, match=r"has no model.layers.2"):
        distfuse.shard(deeper, mesh, weights=folder)


def test_what_cannot_work_is_refused_with_the_cure(world):
    mesh = mesh_of(dict(tp=-1))
    with pytest.raises(ValueError, match=f"needs 6 ranks, but the job has {world.size}.*dp={world.size // 2}, tp=2"):
        distfuse.device_mesh(tp=2, dp=3)
    with pytest.raises(ValueError, match="tp can be 1, 3;"):
        distfuse.shard(base_model(hidden_size=36, num_attention_heads=9, num_key_value_heads=3), mesh)
    with pytest.raises(ValueError, match="'q_prj' matches no module"):
        distfuse.shard(base_model(), mesh, plan={"q_prj": "colwise"})
    with pytest.raises(ValueError, match="unknown style 'columns'"):
        distfuse.shard(base_model(), mesh, plan={"q_proj": "columns"})
    with pytest.raises(ValueError, match=r"cannot split .*o_proj.lora_magnitude_vector"):
        distfuse.shard(lora_model(lora=dict(use_dora=True)), mesh)
    with pytest.raises(ValueError, match=r"With dropout, .* must divide"):
        distfuse.shard(lora_model(lora=dict(lora_dropout=0.1), intermediate_size=51), mesh)
    with pytest.raises(ValueError, match="no tensor-parallel plan"):
        distfuse.shard(nn.Linear(2, 2), mesh)
    with pytest.raises(ValueError, match="Pass weights="):
        distfuse.shard(base_model().to("meta"), mesh)
    model = distfuse.shard(lora_model(), mesh)
    with pytest.raises(ValueError, match="sharded already"):
        distfuse.shard(model, mesh)
    with pytest.raises(ValueError, match="got different inputs"):
        model(**batch(world.rank))


def test_adapters_that_would_train_differently_are_refused(tmp_path):
    mesh = mesh_of(dict(tp=-1))
    tied = dict(target_modules=["embed_tokens"], ensure_weight_tying=True)
    with pytest.raises(ValueError, match=r"lora_embedding_B.* two parameters in the same memory"):
        distfuse.shard(with_lora(base_model(tie_word_embeddings=True), **tied), mesh_of(dict(dp=-1)))
    with pytest.raises(ValueError, match="cannot split the Velora adapter"):
        distfuse.shard(with_lora(base_model(), velora_config=dict(num_groups=2)), mesh)
    with pytest.raises(ValueError, match="Prefix tuning"):
        distfuse.shard(with_prompt(peft.PrefixTuningConfig), mesh)
    save_file({}, tmp_path / "model.safetensors")
    with torch.device("meta"):
        varied, prompted = with_lora(base_model(), velora_config=dict(num_groups=2)), with_prompt()
    with pytest.raises(ValueError, match="starts in a way of its own"):
        distfuse.shard(varied, mesh_of(dict(fsdp=-1)), weights=tmp_path)
    with pytest.raises(ValueError, match="cannot start a learned prompt"):
        distfuse.shard(prompted, mesh, weights=tmp_path)


def test_a_learned_prompt_trains_saves_and_loads(folder, world):
    model = with_prompt().to(world.device)
    want = model.prompt_encoder.default.embedding.weight.detach().clone()
    assert_same_gradients(model, mesh_of(WIDEST))
    model = distfuse.shard(with_prompt(), mesh_of(dict(fsdp=-1)))
    distfuse.save(model, folder)
    nn.init.zeros_(model.prompt_encoder.default.embedding.weight)
    model.load_adapter(folder, "default")
    assert_close(whole(model.prompt_encoder.default.embedding.weight), want)


def test_embeddings_and_a_merged_model_are_saved_whole_and_the_latter_does_not_run(folder):
    alone, model = lora_model(), distfuse.shard(lora_model(), mesh_of(WIDEST))
    model.save_pretrained(folder, save_embedding_layers=True)
    want = peft.get_peft_model_state_dict(alone.cpu(), save_embedding_layers=True)
    assert_close(load_file(folder / "adapter_model.safetensors"), want)
    merged = model.merge_and_unload()
    merged.save_pretrained(folder / "merged")
    assert_close(load_file(folder / "merged/model.safetensors"), dict(alone.merge_and_unload().state_dict()))
    with pytest.raises(RuntimeError, match=r"q_proj was replaced .* call merge_adapter"):
        merged(**batch(0))


def test_an_adapter_added_after_sharding_is_refused():
    model = distfuse.shard(lora_model(), mesh_of(dict(dp=-1)))
    model.add_adapter("late", peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(RuntimeError, match=r"late was added after distfuse.shard"):
        model(**batch(0))


@pytest.mark.parametrize("axis", ["fsdp", "tp"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
def test_a_split_model_takes_an_adapter_and_can_then_be_saved_but_not_run(axis, compiled, folder):
    alone, model = lora_model(), distfuse.shard(lora_model(), mesh_of({axis: -1}))
    model = distfuse.jit(model) if compiled else model
    with pytest.warns(UserWarning, match="pass it a sharded ref_model"):
        model.add_adapter("late", peft.LoraConfig(target_modules=["q_proj"]))
    distfuse.save(model, folder)
    assert_close(load_file(folder / "adapter_model.safetensors"), peft.get_peft_model_state_dict(alone.cpu()))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"late was added after distfuse.shard. Add all adapters first"):
            model(**batch(0))


def test_a_copy_of_a_split_model_does_not_run():
    model = distfuse.shard(lora_model(), mesh_of(dict(tp=-1)))
    with pytest.raises(RuntimeError, match="Copy first"):
        copy.deepcopy(model)(**batch(0))


def test_accelerate_and_trainer_see_the_ranks(world, tmp_path):
    import accelerate

    arguments, accelerator = transformers.TrainingArguments(tmp_path), accelerate.Accelerator()
    assert (accelerator.process_index, accelerator.num_processes) == (world.rank, world.size)
    assert (arguments.process_index, arguments.world_size) == (world.rank, world.size)
    assert distfuse.init() is world


PLANNER = """
import json, sys, torch, peft, transformers, distfuse
with torch.device("meta"):
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **json.loads(sys.argv[1])))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear"))
    ids = torch.empty(2, 8, dtype=torch.long)
plan = distfuse.estimate(model, dict(fsdp=2, tp=2), dict(input_ids=ids, labels=ids), rank=3)
print(plan, file=sys.stderr)
print(json.dumps([plan.parameters, {f"{t.axis} {t.op}": [t.calls, t.bytes] for t in plan.collectives}]))
"""


def test_the_estimate_of_a_rank_is_what_it_holds_and_sends(world):
    mesh = mesh_of(dict(fsdp=2, tp=2))
    model = distfuse.shard(lora_model(), mesh)
    model(**batch(0, mesh)).loss.backward()
    with collectives() as calls:
        model(**batch(1, mesh)).loss.backward()
    if world.rank == 3:
        sent = {}
        for call in calls:
            entry = sent.setdefault(f"{'tp' if call.members == (2, 3) else 'fsdp'} {call.op}", [0, 0])
            entry[:] = entry[0] + 1, entry[1] + call.numel * call.dtype.itemsize
        held = sum(distributed_api.local_tensor(p).nbytes for p in model.parameters())
        planned = subprocess.check_output([forking.PYTHON, "-c", PLANNER, json.dumps(SIZES)])
        assert json.loads(planned) == [held, sent]
