"""Linear layers in 4 bits whose weights can be split: bitsandbytes' own keep them flat, with scales out of sight.

Here the codes and the scales are frozen parameters with a row for each output feature, so `tp` and FSDP split them as
they would the weight. They dequantize to bitsandbytes' numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from distfuse.hf.four_bits import SCALES_IN_A_BLOCK
from distfuse.hf.sharding.checkpoint import Reader, Slot
from distfuse.hf.structure import heads_of
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import autocast_dtype
from distfuse.mesh.replicas import copy_from_first

BLOCK = 64
_STORAGE = torch.bfloat16  # FSDP in torch 2.11 takes only floats. It also holds the numbers 0 to 255 exactly.
_CODES_IN_A_WORD = 4
_NOT_OF_THE_BASE = ("modules_to_save", "original_module")


@dataclass(frozen=True)
class Format:
    kind: str
    block: int
    doubly: bool  # The scales are quantized too.
    dtype: torch.dtype  # Of the weight before it was quantized.
    compute: torch.dtype | None

    def bits(self) -> float:
        return 4 + (16 if self.doubly else 32) / self.block


def _dequantized(how: Format, codes: Tensor, scales: Tensor, *second: Tensor) -> Tensor:
    if how.doubly:
        steps, offset, levels = second
        scales = levels[scales.int()].unflatten(1, (steps.shape[1], -1)) * steps[..., None] + offset
    shape = len(codes), codes.shape[1] * _CODES_IN_A_WORD
    return torch.ops.bitsandbytes.dequantize_4bit.default(
        codes.view(-1, 1), scales.flatten(), how.block, how.kind, shape, how.dtype
    )


class _Product(torch.autograd.Function):
    """Backward dequantizes again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, how: Format, *parts: Tensor) -> Tensor:
        ctx.how = how
        ctx.save_for_backward(*parts)
        return F.linear(x, _dequantized(how, *parts).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        parts = ctx.saved_tensors
        return gradient @ _dequantized(ctx.how, *parts).to(gradient.dtype), None, *[None] * len(parts)


class FourBitLinear(nn.Linear):
    """Under double quantization, a scale is `levels[scales] * steps + offset`, with a step for each run of them."""

    four_bits: Format

    def forward(self, input: Tensor) -> Tensor:
        how = self.four_bits
        if self.weight.dtype != _STORAGE:
            raise RuntimeError("A model with split 4-bit weights was cast, which spoils them. Load it anew.")
        dtype = autocast_dtype(input) or how.compute or input.dtype
        second = (self.steps, self.offset, self.levels) if how.doubly else ()
        out = _Product.apply(input.to(dtype), how, self.weight, self.scales, *second)
        return (out if self.bias is None else out + self.bias.to(dtype)).to(input.dtype)


def is_quantized(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) and hasattr(layer.weight, "quant_state")


def resolve(model: nn.Module, config: Any, splits: bool) -> dict[nn.Module, Format]:
    """The layers that `config` is to quantize, and if the mesh `splits` weights, those that are quantized already."""
    if config is not None and not getattr(config, "load_in_4bit", False):
        raise ValueError("shard's quantization_config must be transformers' BitsAndBytesConfig(load_in_4bit=True).")
    skipped = {*_NOT_OF_THE_BASE, *(getattr(config, "llm_int8_skip_modules", None) or ())}
    skipped |= {name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules", None) or ()}
    heads, found = {layer for head in heads_of(model) for layer in head.modules()}, dict[nn.Module, Format]()
    layer: Any
    for name, layer in model.named_modules():
        is_of_the_base = ".lora_" not in name and not any(f".{part}." in f".{name}." for part in skipped)
        is_wanted = config is not None and type(layer) is nn.Linear and is_of_the_base and layer not in heads
        if splits and is_quantized(layer):
            if (state := layer.weight.quant_state) is None or layer in heads:
                raise ValueError(f"{name} is an output layer in 4 bits, or not quantized yet, and cannot be split.")
            found[layer] = Format(state.quant_type, state.blocksize, state.nested, state.dtype, layer.compute_dtype)
        elif is_wanted and not layer.weight.requires_grad:
            kind, doubly = config.bnb_4bit_quant_type, config.bnb_4bit_use_double_quant
            found[layer] = Format(kind, BLOCK, doubly, layer.weight.dtype, config.bnb_4bit_compute_dtype)
        if layer in found and layer.in_features % found[layer].block:
            raise ValueError(
                f"{name} has {layer.in_features} input features, which are no whole blocks of {found[layer].block} "
                "for 4 bits. Name it in the configuration's llm_int8_skip_modules."
            )
    if config is not None and not found:
        raise ValueError("quantization_config found no frozen linear layer to quantize. Add adapters first.")
    for name, layer in model.named_modules():
        is_lora = hasattr(layer, "lora_A") and not getattr(layer, "lora_variant", None)
        if getattr(layer, "base_layer", None) in found and (not is_lora or hasattr(layer, "parameter_name")):
            raise ValueError(f"The adapter of {name} may read its weight, which is split in 4 bits. Use plain LoRA.")
    return found


def check_columns(name: str, layer: Any, how: Format, size: int) -> None:
    """For a layer whose input features `size` ranks split."""
    if layer.in_features % (size * how.block):
        raise ValueError(
            f"tp={size} would cut the blocks of {how.block} in which the {layer.in_features} input features of {name} "
            "are quantized. Use a smaller tp, and give the rest to fsdp."
        )


def convert(layer: Any, how: Format, column_parts: int = 1) -> Tensor:
    """Gives the layer its new parameters, on the meta device, and returns the weight that it had."""
    import bitsandbytes.functional as bnb

    layer.state_dict()  # This undoes the layout in which bitsandbytes leaves a weight after inference on a CPU.
    old, rows, blocks = layer.weight, layer.out_features, layer.in_features // how.block
    parts = {
        "weight": ((rows, layer.in_features // _CODES_IN_A_WORD), _STORAGE),
        "scales": ((rows, blocks), torch.float32),
    }
    if how.doubly:
        run = math.gcd(blocks // column_parts, SCALES_IN_A_BLOCK)
        parts |= {"scales": ((rows, blocks), _STORAGE), "steps": ((rows, blocks // run), torch.float32)}
        parts |= {"offset": ((1, 1), torch.float32)}
        layer.register_buffer("levels", bnb.create_dynamic_map(), persistent=False)
    for name, (shape, dtype) in parts.items():
        api.parameter_slots(layer)[name] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
    vars(layer).pop("quant_state", None)
    layer.__class__, layer.four_bits = FourBitLinear, how
    return old


def _refuse_merging(*_args: Any, **_kwargs: Any) -> None:
    raise RuntimeError("Adapters cannot be merged into split 4-bit weights. Save them, and merge in one process.")


def install(
    model: nn.Module,
    formats: dict[nn.Module, Format],
    column_parts: dict[nn.Module, int],
    read: Reader,
    groups: Iterable[dist.ProcessGroup],
    device: torch.device,
) -> Reader:
    """Returns the reader that also fills the new parameters. It quantizes one whole matrix at a time, on `device`."""
    import bitsandbytes.functional as bnb

    weights = {layer: convert(layer, how, column_parts.get(layer, 1)) for layer, how in formats.items()}
    for wrapper in (module for module in model.modules() if getattr(module, "base_layer", None) in formats):
        vars(wrapper)["merge"] = _refuse_merging

    @functools.lru_cache(1)
    def parts_of(layer: Any) -> dict[str, Tensor]:
        weight, how, rows = weights.pop(layer), formats[layer], layer.out_features
        if (state := getattr(weight, "quant_state", None)) is not None:
            codes = weight.data
        else:
            whole = (read((layer, "weight"), ()) if weight.is_meta else weight.data).to(device, how.dtype)
            options: dict[str, Any] = {
                "blocksize": how.block,
                "compress_statistics": how.doubly,
                "quant_type": how.kind,
            }
            codes, state = bnb.quantize_4bit(whole, **options)
        parts = {"weight": codes.flatten().view(_STORAGE).view(rows, -1), "scales": state.absmax.view(rows, -1)}
        if how.doubly:
            repeats = state.state2.blocksize * layer.steps.shape[1] // layer.scales.shape[1]
            steps = state.state2.absmax.repeat_interleave(repeats)[: layer.steps.numel()]
            parts |= {"steps": steps.view(rows, -1), "offset": state.offset.view(1, 1)}
        return {name: x if weight.is_meta else copy_from_first(x.to(device), groups) for name, x in parts.items()}

    def read_any(slot: Slot, index: tuple[slice, ...]) -> Tensor:
        if slot[0] not in formats or slot[1] == "bias":
            return read(slot, index)
        return parts_of(slot[0])[slot[1]][index].clone(memory_format=torch.contiguous_format)

    return read_any
