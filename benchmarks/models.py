"""Well-known models by their sizes, so that they can be built offline, with random weights and adapters."""

import math
import zlib
from typing import Any

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D


def _sizes(
    family: str, vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        **rest,
    }


def _with_vision(text: dict[str, Any], depth: int, hidden: int, heads: int) -> dict[str, Any]:
    """Qwen3-VL. Its special tokens are those below 3, which no batch draws."""
    vision: dict[str, Any] = {
        "depth": depth,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_heads": heads,
    }
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": list(range(5, depth - 1, 6))}
    tokens = {"video_token_id": 0, "vision_start_token_id": 1, "image_token_id": 2}
    shared = {name: text[name] for name in ("vocab_size", "tie_word_embeddings")}
    parts = {"text_config": text | {"use_cache": False}, "vision_config": vision}
    return {"model_type": "qwen3_vl", **parts, **shared, **tokens}


_LATENT_ATTENTION = {"kv_lora_rank": 512, "q_lora_rank": 1536}
KNOWN = {
    "meta-llama/Llama-3.2-1B": _sizes(
        "llama", 128256, 2048, 8192, 16, 32, 8, rms_norm_eps=1e-5, tie_word_embeddings=True
    ),
    "meta-llama/Llama-3.1-8B": _sizes("llama", 128256, 4096, 14336, 32, 32, 8, rms_norm_eps=1e-5),
    "meta-llama/Llama-3.1-70B": _sizes("llama", 128256, 8192, 28672, 80, 64, 8, rms_norm_eps=1e-5),
    "Qwen/Qwen2.5-0.5B": _sizes("qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True),
    "google/gemma-3-1b-pt": _sizes("gemma3_text", 262144, 1152, 6912, 26, 4, 1, tie_word_embeddings=True)
    | {"head_dim": 256, "sliding_window": 512},
    "Qwen/Qwen3-30B-A3B": _sizes("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "openai/gpt-oss-20b": _sizes("gpt_oss", 201088, 2880, 2880, 24, 64, 8, num_local_experts=32)
    | {"max_position_embeddings": 131072},
    "Qwen/Qwen3.5-2B": _sizes("qwen3_5_text", 248320, 2048, 6144, 24, 8, 2, tie_word_embeddings=True)
    | {"linear_num_value_heads": 16},
    "Qwen/Qwen3-VL-2B-Instruct": _with_vision(
        _sizes("qwen3_vl_text", 151936, 2048, 6144, 28, 16, 8, head_dim=128, tie_word_embeddings=True), 24, 1024, 16
    ),
    "mistralai/Mixtral-8x7B-v0.1": _sizes("mixtral", 32000, 4096, 14336, 32, 32, 8)
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "deepseek-ai/DeepSeek-V2.5": _sizes("deepseek_v2", 102400, 5120, 12288, 60, 128, 128, **_LATENT_ATTENTION)
    | {"first_k_dense_replace": 1, "n_routed_experts": 160, "n_shared_experts": 2, "moe_intermediate_size": 1536}
    | {"num_experts_per_tok": 6, "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0}
    | {"topk_method": "group_limited_greedy"},
    "deepseek-ai/DeepSeek-V3": _sizes("deepseek_v3", 129280, 7168, 18432, 61, 128, 128, **_LATENT_ATTENTION)
    | {"first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1, "moe_intermediate_size": 2048}
    | {"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    "tiny": _sizes("llama", 512, 64, 128, 2, 4, 2),
    "tiny-experts": _sizes("qwen3_moe", 512, 64, 128, 2, 4, 2, head_dim=16)
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "tiny-vision": _with_vision(_sizes("qwen3_vl_text", 512, 64, 128, 2, 4, 2, head_dim=16), 2, 32, 2),
}


def known_config(name: str, layers: int | None = None) -> Any:
    sizes: dict[str, Any] = KNOWN[name] | ({"num_hidden_layers": layers} if layers else {})
    return transformers.AutoConfig.for_model(**sizes, use_cache=False)


def random_model(
    config: Any, dtype: torch.dtype, attention: str | None, device: torch.device, trust_remote_code: bool = False
) -> Any:
    torch.manual_seed(0)
    task = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    with device:
        return task.from_config(config, dtype=dtype, attn_implementation=attention, trust_remote_code=trust_remote_code)


def quantize(model: Any, device: torch.device) -> None:
    """To NF4 with double quantization, as `from_pretrained` would, without the trip to the disk."""
    import bitsandbytes as bnb

    for name in linear_names(model):
        old = model.get_submodule(name)
        new = bnb.nn.Linear4bit(old.in_features, old.out_features, False, old.weight.dtype, True, "nf4", device="meta")
        weight: Any = bnb.nn.Params4bit(old.weight.data, False, quant_type="nf4", module=new)
        new.weight, new.bias = weight.to(device), old.bias
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def linear_names(model: Any) -> list[str]:
    head = model.get_output_embeddings()
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    ]


def _fused_experts(model: Any) -> list[str]:
    return [name for name, weights in model.named_parameters() if weights.dim() == 3 and "experts" in name.split(".")]


def add_lora(model: Any, **changes: Any) -> Any:
    options: dict[str, Any] = {"r": 16, "lora_alpha": 32, "target_modules": linear_names(model), **changes}
    if "target_modules" not in changes and (experts := _fused_experts(model)):
        # Named outright, because PEFT's releases disagree on whether they count as linears. Gate and up share a
        # parameter, which gets both their ranks, as it does in PEFT's own conversion.
        options["target_parameters"] = experts
        options["rank_pattern"] = {r".*\.gate_up_proj": 2 * options["r"]}
        options["alpha_pattern"] = {r".*\.gate_up_proj": 2 * options["lora_alpha"]}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@torch.no_grad()
def randomize_adapters(model: torch.nn.Module) -> None:
    """PEFT starts B at zero, which makes A's gradient zero and would hide any error in it.

    Each tensor is seeded by its name, so that systems which build their adapters differently still start alike.
    """
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            spread = 0.02 if ".lora_B." in name else 1 / math.sqrt(3 * parameter.shape[-1])
            generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
            parameter.normal_(0, spread, generator=generator)
