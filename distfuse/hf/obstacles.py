"""Set-ups that cannot be compiled, each with its cause and its cure. They are told before Dynamo trips over them."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from distfuse.hf.device_map import is_offloaded, spans_devices

ZERO_3 = "DeepSpeed ZeRO-3 partitions its weights: use ZeRO-2, or distfuse.shard"
DATA_PARALLEL = "DataParallel copies it at every step: start a rank for each GPU, or set CUDA_VISIBLE_DEVICES to one"
FLASH = 'it needs flash-attn, which cannot be compiled: load the model with attn_implementation="eager"'


def _is_8bit(module: nn.Module) -> bool:
    return any(type(weight).__name__ == "Int8Params" for weight in module.parameters())


_OF_A_PART: dict[str, Callable[[nn.Module], bool]] = {
    "load_in_8bit picks its outliers from the data: use load_in_4bit, or 16-bit weights": _is_8bit,
    "device_map offloads its weights: quantize the model to fit, or use distfuse.shard": is_offloaded,
    "device_map splits it between devices: keep each block on one": spans_devices,
}


def obstacle_in(part: nn.Module) -> str | None:
    """Why this block, layer or head must run eagerly."""
    return next((reason for reason, applies in _OF_A_PART.items() if applies(part)), None)


def is_partitioned(model: nn.Module) -> bool:
    """ZeRO-3 marks all parameters, at loading or when the engine is made."""
    return hasattr(next(nn.Module.parameters(model), None), "ds_id")


def is_replicated(model: nn.Module) -> bool:
    return any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in model.modules())
