"""Tiny random models of many families, and their comparison with eager PyTorch."""

import copy
import types

import peft
import pytest
import torch
import transformers

import distfuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 97
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
DECODER = ENCODER | TOKENS | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
EXPERTS = DECODER | {"num_hidden_layers": 2, "num_experts_per_tok": 2}
LATENT = ENCODER | TOKENS | {"num_hidden_layers": 2, "num_key_value_heads": 4, "initializer_range": 0.1}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"first_k_dense_replace": 1, "n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 16}
LATENT |= {"num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
FAMILIES = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 5},
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER | WINDOWS,
    "gemma3_text": DECODER | WINDOWS,
    "phi3": DECODER,
    "gpt2": TOKENS | {"n_embd": 32, "n_layer": 3, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": ENCODER | TOKENS,
    "bert": ENCODER | TOKENS | NO_DROPOUT,
    "t5": TOKENS
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0},
    "vit": ENCODER | NO_DROPOUT | {"image_size": 8, "patch_size": 4, "num_labels": 5},
    "bloom": TOKENS | {"hidden_size": 32, "n_layer": 3, "n_head": 4, "initializer_range": 0.1},
    "mpt": TOKENS | {"d_model": 32, "n_layers": 3, "n_heads": 4, "initializer_range": 0.1},
    "falcon": TOKENS | {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "alibi": True},
    "gpt_oss": EXPERTS | WINDOWS | {"num_hidden_layers": 3, "num_local_experts": 4},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "moe_intermediate_size": 16, "norm_topk_prob": True},
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": LATENT,
}
TASKS = {"bert": "MaskedLM", "t5": "Seq2SeqLM", "vit": "ImageClassification"}


def build(family, attention="sdpa", dtype=torch.float32, settings=None, **lora):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES.get(family, DECODER) | (settings or {}))
    task = getattr(transformers, f"AutoModelFor{TASKS.get(family, 'CausalLM')}")
    base = task.from_config(config, attn_implementation=attention, dtype=dtype)
    if experts := [name for name, weight in base.named_parameters() if weight.dim() == 3 and "experts" in name]:
        linears = [name for name, module in base.named_modules() if type(module) is torch.nn.Linear]
        lora = {"target_parameters": experts, "target_modules": linears[:-1]} | lora
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
    return randomise_adapters(model).to(DEVICE).train()


def randomise_adapters(model):
    """With PEFT's zeros, half of the gradients would be zero whatever is computed."""
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    return model


def batch(family="llama", rows=2, length=12, seed=0, padding="right"):
    generator = torch.Generator().manual_seed(seed)
    if family == "vit":
        inputs = {"pixel_values": torch.randn(rows, 3, 8, 8, generator=generator), "labels": torch.arange(rows)}
    else:
        ids = torch.randint(3, VOCABULARY, (rows, length), generator=generator)
        inputs = {"input_ids": ids, "labels": ids.clone()}
        if padding:
            hidden = slice(-3, None) if padding == "right" else slice(3)
            inputs["attention_mask"] = torch.ones_like(ids)
            inputs["attention_mask"][0, hidden], inputs["labels"][0, hidden] = 0, -100
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def step(model, inputs):
    """The loss, and all gradients as one vector."""
    model.zero_grad()
    loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def agree(compiled, eager, inputs, tolerance=1e-4):
    (loss, gradients), (expected_loss, expected) = step(compiled, inputs), step(eager, inputs)
    torch.testing.assert_close(loss, expected_loss, rtol=tolerance, atol=tolerance)
    assert (gradients - expected).norm() <= tolerance * expected.norm() > 0


def pair(model):
    """The model compiled, and an eager copy."""
    eager = copy.deepcopy(model)
    return distfuse.jit(model, strict=True), eager


def graphs(model, suffix):
    return [graph for graph in distfuse.explain(model).graphs if graph.region.endswith(suffix)]


def assert_whole(model):
    explanation = distfuse.explain(model)
    assert explanation.fusions and not explanation.fallbacks and not explanation.graph_breaks


@pytest.fixture(scope="session")
def zoo():
    helpers = (build, randomise_adapters, batch, step, agree, pair, graphs, assert_whole)
    return types.SimpleNamespace(device=DEVICE, **{helper.__name__: helper for helper in helpers})
