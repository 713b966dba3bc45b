"""The training steps that are compared: a model, the shape of its batches, and a variant."""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
from harness import Batch, BenchmarkError

UNSCORED = -100
IMAGE_TOKEN, PATCH = 2, 3 * 2 * 16 * 16  # A patch has colours, frames, a height and a width.


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    longest: int
    # The torch.compile set-up that is fastest on this workload.
    rival: str
    # With a shortest length, the rows are padded chats: their lengths vary, and the first half of each is a prompt.
    shortest: int | None = None
    layers: int | None = None
    attention: str = "sdpa"
    has_floor: bool = True
    variants: tuple[str, ...] = ()
    memory: str | None = None
    image: int = 0  # Each row then starts with a square image of this many patches a side, four to a token.


WORKLOADS = {
    "llama-1b": Workload("meta-llama/Llama-3.2-1B", 2, 2048, "inductor-blocks"),
    "llama-8b": Workload("meta-llama/Llama-3.1-8B", 2, 2048, "inductor-tuned"),
    "long-8b": Workload("meta-llama/Llama-3.1-8B", 1, 32768, "inductor-tuned"),
    "qwen-short": Workload("Qwen/Qwen2.5-0.5B", 1, 512, "inductor-graphs"),
    "gemma-1b": Workload("google/gemma-3-1b-pt", 2, 2048, "inductor-tuned", has_floor=False),
    "ragged-1b": Workload("meta-llama/Llama-3.2-1B", 8, 768, "inductor-tuned", shortest=64, has_floor=False),
    "ragged-8b": Workload("meta-llama/Llama-3.1-8B", 8, 768, "inductor-tuned", shortest=64, has_floor=False),
    "qwen-chat": Workload("Qwen/Qwen2.5-0.5B", 4, 320, "inductor-tuned", shortest=32, has_floor=False),
    "deepseek-2l": Workload(
        "deepseek-ai/DeepSeek-V2.5", 1, 128, "inductor-graphs", layers=2, attention="eager", has_floor=False
    ),
    "qwen-moe-6l": Workload("Qwen/Qwen3-30B-A3B", 2, 2048, "inductor-tuned", layers=6, has_floor=False),
    "gpt-oss-4l": Workload(
        "openai/gpt-oss-20b", 2, 2048, "inductor-tuned", layers=4, attention="eager", has_floor=False
    ),
    "hybrid-2b": Workload("Qwen/Qwen3.5-2B", 2, 2048, "inductor-tuned", has_floor=False),
    "vision-2b": Workload("Qwen/Qwen3-VL-2B-Instruct", 4, 1024, "inductor-tuned", has_floor=False, image=48),
    "tiny-vision": Workload("tiny-vision", 2, 32, "inductor-tuned", has_floor=False, image=4),
    "tiny": Workload("tiny", 2, 32, "inductor-blocks"),
    "tiny-ragged": Workload("tiny", 4, 48, "inductor-tuned", shortest=8, has_floor=False),
}
# What each variant changes in the LoRA configuration.
VARIANTS: dict[str, dict[str, Any]] = {
    "dropout": {"lora_dropout": 0.05},
    "r64": {"r": 64},
    "qv": {"target_modules": ["q_proj", "v_proj"]},
    "checkpoint": {},
    "full": {},
    "nf4": {},
    "fp8": {},
}
LENGTH_OR_BUDGET = re.compile(r"[1-9]\d*|(?=.*[1-9])\d+(\.\d+)?GiB")  # Neither is zero.


def find_workload(name: str) -> Workload:
    base, *variants = name.split("+")
    if base not in WORKLOADS or not all(x in VARIANTS or LENGTH_OR_BUDGET.fullmatch(x) for x in variants):
        suffixes = (
            ", ".join(f"+{suffix}" for suffix in VARIANTS) + ", a length such as +8192 or a budget such as +7.5GiB"
        )
        raise BenchmarkError(f"Unknown workload {name}. Choose from {', '.join(WORKLOADS)}, alone or with {suffixes}.")
    workload = WORKLOADS[base]
    longest = next((int(x) for x in variants if x.isdigit()), workload.longest)
    memory = next((x for x in variants if x.endswith("GiB")), None)
    rival = "inductor-tuned" if variants else workload.rival
    return replace(workload, variants=tuple(variants), longest=longest, memory=memory, rival=rival)


def make_batches(workload: Workload, vocabulary: int, count: int, device: torch.device) -> list[Batch]:
    generator = torch.Generator().manual_seed(1)
    batches = []
    for _ in range(count):
        lengths = torch.full((workload.rows, 1), workload.longest)
        if workload.shortest:
            lengths.random_(workload.shortest, workload.longest + 1, generator=generator)
        tokens = torch.randint(3, vocabulary, (workload.rows, int(lengths.max())), generator=generator)
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if workload.shortest:
            positions = torch.arange(tokens.shape[1])
            real = positions < lengths
            batch["attention_mask"] = real.long()
            batch["labels"] = tokens.where(real & (positions >= lengths // 2), UNSCORED)
        if side := workload.image:
            tokens[:, : side**2 // 4], batch["labels"][:, : side**2 // 4] = IMAGE_TOKEN, UNSCORED
            batch["mm_token_type_ids"] = (tokens == IMAGE_TOKEN).int()
            batch["pixel_values"] = torch.randn(workload.rows * side**2, PATCH, generator=generator)
            batch["image_grid_thw"] = torch.tensor([[1, side, side]] * workload.rows)
        batches.append({name: tensor.to(device) for name, tensor in batch.items()})
    return batches


def count_tokens(batches: list[Batch]) -> int:
    """Padding does not count."""
    return sum(int(b["attention_mask"].sum()) if "attention_mask" in b else b["input_ids"].numel() for b in batches)
