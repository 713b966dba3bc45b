"""Builds a workload's model under each system that is compared, as that system's users would set it up."""

import tempfile
from typing import Any

import models
import torch
import transformers
from workloads import VARIANTS, Workload

import distfuse


def graphs_captured() -> int:
    """By Dynamo in this process, which distfuse and torch.compile both use."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def explanation(model: Any) -> dict[str, Any]:
    explained = distfuse.explain(model)
    return {
        "fusions": len(explained.fusions),
        "compilations": explained.compilations,
        "fallbacks": [str(entry) for entry in explained.fallbacks],
    }


def build(workload: Workload, system: str, device: torch.device, tokenizer: str) -> Any:
    config = models.known_config(workload.model, workload.layers)
    if system == "unsloth":
        model = _unsloth(config, workload, device, tokenizer)
        models.randomize_adapters(model)
        return model.train()

    model = base = models.random_model(config, torch.bfloat16, workload.attention, device)
    if system == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=base)
    if "nf4" in workload.variants and system != "fp32":
        models.quantize(base, device)
    if checkpoints := "checkpoint" in workload.variants or (workload.memory is not None and system != "distfuse"):
        base.gradient_checkpointing_enable()
    if "full" not in workload.variants:
        changes = {key: value for name in workload.variants for key, value in VARIANTS.get(name, {}).items()}
        model = models.add_lora(base, **changes)
        models.randomize_adapters(model)
    model.train()

    match system:
        case "distfuse":
            return distfuse.jit(model, memory=workload.memory, precision="fp8" if "fp8" in workload.variants else None)
        case "fp32":
            return model.float()
        case "inductor":
            model.compile()
        case "inductor-graphs":
            model.compile(mode="reduce-overhead")
        case "inductor-blocks" | "inductor-tuned":
            # Without this, torch.compile captures nothing inside transformers' checkpointed layers.
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = checkpoints
            for block in base.modules():
                if isinstance(block, transformers.GradientCheckpointingLayer):
                    block.compile()
    if system == "inductor-tuned":
        base.loss_function = torch.compile(base.loss_function)
        # cuDNN's attention is the fastest, but stalls to plan at every new length.
        torch.backends.cuda.enable_cudnn_sdp(workload.shortest is None)
    return model


def _unsloth(config: Any, workload: Workload, device: torch.device, tokenizer: str) -> Any:
    """Unsloth patches a model as it loads it, so the random weights go through a folder. Any tokenizer will do."""
    from unsloth import FastLanguageModel

    with tempfile.TemporaryDirectory() as folder:
        base = models.random_model(config, torch.bfloat16, workload.attention, device)
        targets = sorted({name.rpartition(".")[2] for name in models.linear_names(base)})
        base.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        del base
        torch.cuda.empty_cache()
        own = {"use_gradient_checkpointing": "checkpoint" in workload.variants and "unsloth"}
        model, _ = FastLanguageModel.from_pretrained(
            folder, max_seq_length=max(2048, workload.longest), dtype=torch.bfloat16, load_in_4bit=False, **own
        )
        return FastLanguageModel.get_peft_model(
            model, r=16, lora_alpha=32, lora_dropout=0, target_modules=targets, **own
        )
