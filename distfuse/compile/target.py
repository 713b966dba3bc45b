"""What a plan is made for. Planning never looks at a tensor's device, so any machine can plan for any GPU."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Any

import torch

EXECUTORS = ("triton", "interpreter", "reference")


@dataclass(frozen=True)
class Target:
    """The defaults describe an H100. A CPU runs the plan that an H100 would."""

    executor: str
    arch: int = 90
    processors: int = 132
    shared_memory: int = 227 * 1024
    deterministic: bool = False
    verifies: bool = False
    fp8: bool = False  # Whether large products may be rounded to it.
    chunks: bool = False  # Whether the widest stretch of ops runs on a chunk of tokens at a time, to save memory.


def target_for(device: torch.device, fp8: bool = False) -> Target:
    on_gpu = device.type == "cuda"
    executor = os.environ.get("DISTFUSE_EXECUTOR") or ("triton" if on_gpu else "reference")
    if executor not in EXECUTORS:
        raise ValueError(f"DISTFUSE_EXECUTOR is {executor!r}: set it to one of {', '.join(EXECUTORS)}, or unset it")
    if executor != "reference" and device.type != ("cuda" if executor == "triton" else "cpu"):
        raise ValueError(
            f"DISTFUSE_EXECUTOR={executor} cannot run tensors on {device}: 'triton' needs an NVIDIA GPU and "
            "'interpreter' the CPU. Move the tensors, or unset the variable"
        )
    if (verify := os.environ.get("DISTFUSE_VERIFY") or "0") not in ("0", "1"):
        raise ValueError(f"DISTFUSE_VERIFY is {verify!r}: set it to 0 or 1, or unset it")
    target = Target(executor, *_gpu(device)) if on_gpu else Target(executor)
    if fp8 and target.arch < 89:
        raise ValueError(
            f"precision='fp8' needs a GPU with FP8 (sm_89 or later: RTX 40, L4, H100), and {device} is "
            f"sm_{target.arch}: leave that option out"
        )
    return replace(target, deterministic=torch.are_deterministic_algorithms_enabled(), verifies=verify == "1", fp8=fp8)


@functools.cache
def _gpu(device: torch.device) -> tuple[int, int, int]:
    gpu: Any = torch.cuda.get_device_properties(device)
    return gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin
