"""flash_attention_2 and device_map compile like a plain model. What cannot be compiled says so at once."""

import copy
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook
from transformers import modeling_flash_attention_utils as flash_utils

import distfuse
from distfuse.mesh.logits import LazyLogits
from tests.support import DEVICE, VOCABULARY, distance, llama, tokens, train_step

FLASH = "flash_attention_2"
HERE = "cpu" if DEVICE == "cpu" else "cuda:0"


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    q, k, v = (x.transpose(1, 2).repeat_interleave(q.shape[2] // x.shape[2], 1) for x in (q, k, v))
    scores = q @ k.mT * softmax_scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    seen = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
    ahead = k.shape[2] - q.shape[2]
    seen = seen.tril(ahead) if causal else seen
    seen = seen.triu(ahead - window_size[0]) if window_size[0] >= 0 else seen
    return (scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v).transpose(1, 2)


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    spans = zip(*(itertools.pairwise(ends.tolist()) for ends in (cu_seqlens_q, cu_seqlens_k)))
    options = dropout_p, softmax_scale, causal, window_size, softcap
    return torch.cat(
        [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], *options)[0] for (a, b), (c, d) in spans if b > a]
    )


@pytest.fixture
def with_flash(monkeypatch):
    """Gives a model a stand-in for flash-attn, whose functions are all that transformers' own code lacks."""

    def imports(*_args, **_kwargs):
        return flash_attn_func, flash_attn_varlen_func, None, flash_utils._pad_input, flash_utils._unpad_input

    monkeypatch.setattr(flash_utils, "_lazy_imports", imports)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)

    def switch(model):
        model.config._attn_implementation = FLASH
        return model

    return switch


def packed(*lengths, rows=1, ends=True):
    """As trl's padding-free collator makes it."""
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths]).view(rows, -1)
    batch = tokens(rows, positions.shape[1]) | {"position_ids": positions}
    cumulative = F.pad(torch.tensor(lengths, device=DEVICE).cumsum(0), (1, 0)).int()
    extra = {"cu_seq_lens_q": cumulative, "cu_seq_lens_k": cumulative}
    return batch | (extra | {"max_length_q": max(lengths), "max_length_k": max(lengths)} if ends else {})


def graphs(model):
    return [(graph.region, [fusion.source for fusion in graph.fusions]) for graph in distfuse.explain(model).graphs]


def assert_same_step(models, batch):
    assert distance(*(train_step(model, batch)[1] for model in models)) < 1e-4


@pytest.mark.parametrize("kind", ["padded", "padding-free"])
@pytest.mark.long(but=["padding-free"])
def test_flash_attention_gets_the_graphs_of_sdpa(kind, with_flash):
    models = distfuse.jit(with_flash(llama(layers=2)), strict=True), with_flash(llama(layers=2))
    sdpa = distfuse.jit(llama(layers=2), strict=True)
    for batch in [tokens(padded=True)] if kind == "padded" else [packed(12, 8), packed(5, 15)]:
        assert_same_step(models, batch)
        train_step(sdpa, {name: x for name, x in batch.items() if not name.startswith("max_length")})
    assert graphs(models[0]) == graphs(sdpa) and len(graphs(sdpa)) == 2
    assert models[0].config._attn_implementation == FLASH


@pytest.mark.parametrize(
    "batch",
    [
        packed(12, 8, ends=False) | {"use_cache": True, "attention_mask": torch.ones(1, 20, device=DEVICE).long()},
        packed(12, 8, 5, 15, rows=2),
        packed(12, 8, 5, 15, rows=2, ends=False),
    ],
    ids=["a cache and a mask of ones", "rows with lengths", "rows without"],
)
@pytest.mark.long(but=["a cache*"])
def test_sequences_are_told_apart_as_flash_attention_would(batch, with_flash):
    assert_same_step([distfuse.jit(with_flash(llama(layers=2)), strict=True), with_flash(llama(layers=2))], batch)


def test_packed_sequences_keep_their_sliding_window(with_flash):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.1}
    config = transformers.MistralConfig(vocab_size=VOCABULARY, head_dim=8, sliding_window=6, **sizes)
    eager = with_flash(transformers.MistralForCausalLM(config).to(DEVICE))
    assert_same_step([distfuse.jit(copy.deepcopy(eager), strict=True), eager], packed(12, 8))


def test_blocks_are_recomputed_with_the_attention_that_they_ran(with_flash):
    models = [with_flash(llama(layers=2, lora=False)) for _ in range(2)]
    models[0].model.layers[0].register_forward_hook(lambda *_: None)
    distfuse.jit(models[0], strict=True).gradient_checkpointing_enable()
    assert_same_step(models, packed(12, 8))


def test_packing_that_only_flash_attention_sees_is_not_lost(with_flash):
    batch = packed(12, 8)
    del batch["position_ids"]
    with pytest.raises(distfuse.CompileError, match="pass position_ids that restart"):
        distfuse.jit(with_flash(llama(layers=2)), strict=True)(**batch)


def test_a_soft_cap_keeps_flash_attention_and_says_so(with_flash):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 2}
    config = transformers.Gemma2Config(vocab_size=VOCABULARY, attn_logit_softcapping=0.01, **sizes)
    eager = with_flash(transformers.Gemma2ForCausalLM(config).to(DEVICE))
    with pytest.warns(distfuse.FallbackWarning, match="needs flash-attn"):
        model = distfuse.jit(copy.deepcopy(eager))
    assert_same_step([model, eager], tokens())


def dispatched(*devices, **options):
    """With a block on each of these."""
    model = llama(layers=len(devices), lora=False)
    places = {"model.embed_tokens": devices[0], "model.rotary_emb": devices[0]}
    places |= {f"model.layers.{n}": device for n, device in enumerate(devices)}
    return dispatch_model(
        model, places | {"model.norm": devices[0], "lm_head": devices[0]}, force_hooks=True, **options
    )


@pytest.mark.long
def test_a_device_map_of_one_device_gets_the_graphs_of_a_plain_model():
    models = [distfuse.jit(x, strict=True) for x in (dispatched(HERE, HERE), llama(layers=2, lora=False))]
    assert_same_step(models, tokens())
    assert graphs(models[0]) == graphs(models[1])
    assert isinstance(models[0](**tokens()).logits, LazyLogits)


def test_blocks_on_several_devices_get_their_arguments_moved_outside_their_graph(monkeypatch):
    model, moved, move = dispatched(HERE, HERE, HERE), [], AlignDevicesHook.pre_forward
    for part in model.model.layers[2].modules():
        if hasattr(part, "_hf_hook"):  # Another name of the device stands for a second one.
            part._hf_hook.execution_device = "cpu:0" if DEVICE == "cpu" else "cuda"
    monkeypatch.setattr(AlignDevicesHook, "pre_forward", lambda *a, **k: moved.append(a[1]) or move(*a, **k))
    for _ in range(2):
        distfuse.jit(model, strict=True)
    assert_same_step([model, llama(lora=False)], tokens())
    assert [x for x in moved if x in set(model.model.layers.modules())] == list(model.model.layers)
    regions = [region for region, _ in graphs(model)]
    assert regions.count("LlamaDecoderLayer") == 1 and "the head and its loss" in regions


def test_an_offloaded_block_runs_eagerly_and_says_so(tmp_path):
    with pytest.warns(distfuse.FallbackWarning, match="device_map offloads its weights"):
        model = distfuse.jit(dispatched(HERE, "disk", offload_dir=tmp_path))
    with torch.no_grad():
        torch.testing.assert_close(model(**tokens()).loss, llama(layers=2, lora=False)(**tokens()).loss)


def partition(model):
    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id = number
    return model


def test_zero_3_is_told_at_jit_or_at_the_first_call():
    with pytest.raises(distfuse.CompileError, match="ZeRO-3 partitions its weights: use"):
        distfuse.jit(partition(llama(layers=2)), strict=True)
    model = partition(distfuse.jit(llama(layers=2)))
    with pytest.warns(distfuse.FallbackWarning, match="ZeRO-3"):
        assert_same_step([model, llama(layers=2)], tokens())
    assert len(distfuse.explain(model).fallbacks) == 1 and not distfuse.explain(model).compilations


def test_replicas_of_data_parallel_run_their_own_weights_and_say_that_they_are_not_compiled():
    model = copy.deepcopy(distfuse.jit(llama(layers=2)))
    with pytest.warns(distfuse.FallbackWarning, match="DataParallel .* start a rank for each GPU"):
        replicas = [module._replicate_for_data_parallel() for module in model.modules()]
    assert all(replica.forward.__self__ is replica and replica.train.__self__ is replica for replica in replicas)
    wrapper = torch.nn.DataParallel(llama(layers=2))
    wrapper.device_ids = [0, 1]
    with pytest.raises(distfuse.CompileError, match="DataParallel"):
        distfuse.jit(wrapper, strict=True)


def test_8_bit_blocks_are_told_at_jit_and_the_head_is_still_fused(tmp_path, bitsandbytes):
    llama(layers=2, lora=False).save_pretrained(tmp_path)
    quantized = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantized, device_map=DEVICE
    )
    want = model(**tokens()).loss
    with pytest.warns(distfuse.FallbackWarning, match="load_in_8bit .* use load_in_4bit"):
        distfuse.jit(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", distfuse.FallbackWarning)
        torch.testing.assert_close(model(**tokens()).loss, want, rtol=1e-3, atol=1e-3)
    assert "the head and its loss" in dict(graphs(model))
