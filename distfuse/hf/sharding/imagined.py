"""A model without memory: the graphs of its blocks on a batch, and what a rank of any mesh would hold of it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.convention import Lowered
from distfuse.capture.log import LOG
from distfuse.capture.proving import Tracer
from distfuse.compile.errors import CompileError
from distfuse.hf.regions import make_adapters_traceable
from distfuse.hf.sharding import cp_plan, ep_plan, four_bits, tp_plan
from distfuse.hf.sharding.dry_run import without_memory
from distfuse.hf.sharding.parameters import structure_of
from distfuse.hf.structure import axes_of, heads_of
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import stand_in


def with_adapters(name: str, lora_rank: int) -> nn.Module:
    """From a name or a folder, of which only the configuration is read: in bf16, with LoRA on all linear layers."""
    import peft
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, trust_remote_code=False)
        return peft.get_peft_model(base, peft.LoraConfig(r=lora_rank, target_modules="all-linear")).train()


@dataclass(frozen=True)
class Holdings:
    """Bytes on one rank, and then bytes that FSDP gathers. `sums` counts the layers whose results tp adds up."""

    weights: int
    trained: int
    trained_experts: int
    largest_block: int
    in_blocks: int
    in_root: int
    sums: int


class _Reached(BaseException):
    """The last block has been called."""


def _on_the_cpu(x: Tensor) -> Tensor:
    """The meta device has no autocast."""
    like = torch.empty(0, dtype=x.dtype, device="cpu")
    tensor = stand_in(x.shape, x.stride(), 0, like, x.requires_grad)
    return nn.Parameter(tensor, x.requires_grad) if isinstance(x, nn.Parameter) else tensor


class ImaginedModel:
    """It has its first block's `hidden` states, the bytes that its blocks are `given` beside, and their `graphs`."""

    def __init__(
        self, model: nn.Module, inputs: Mapping[str, Tensor], plan: Mapping[str, str] | None, quantization: Any
    ) -> None:
        if axes_of(model) is not None or LOG in vars(model):
            raise ValueError("estimate takes a model before shard and jit. Call it first, or on another instance.")
        if any(map(four_bits.is_quantized, model.modules())):
            raise ValueError("estimate takes no quantized model. Use `distfuse estimate MODEL --load-in-4bit`.")
        self._model = model = without_memory(model)
        blocks, self._stacks, _ = structure_of(model)
        config = getattr(getattr(model, "config", None), "get_text_config", lambda: None)()
        if not blocks or getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"memory= needs a model with one stack of blocks: omit it for {type(model).__name__}")
        self._blocks, self.window = list(blocks.values()), getattr(config, "sliding_window", None) or math.inf
        self.heads: list[Any] = [x.weight for x in heads_of(model) if isinstance(getattr(x, "weight", None), Tensor)]
        self._tp = functools.cache(functools.partial(tp_plan.resolve, model, plan))
        self._ep = functools.cache(functools.partial(ep_plan.resolve, model))
        self._parts = functools.cache(self._parts_under)
        traced = without_memory(model)
        self._formats = four_bits.resolve(model, quantization, splits=True)
        for layer, how in four_bits.resolve(traced, quantization, splits=True).items():
            four_bits.convert(layer, how)
        calls = _calls_of_blocks(traced, inputs)
        self.hidden = torch.empty(calls[0][1][0].shape, dtype=calls[0][1][0].dtype, device="meta")
        # On imagined tensors transformers builds a mask even where it needs none.
        kinds, length = getattr(config, "layer_types", None) or ["sliding"] * len(calls), self.hidden.shape[1]
        if getattr(config, "_attn_implementation", None) == "sdpa" and "attention_mask" not in inputs:
            for (*_, kwargs), kind in zip(calls, kinds):
                if "attention_mask" in kwargs and (kind == "full_attention" or length < self.window):
                    kwargs["attention_mask"] = None
        others = {id(x): x for _, args, kwargs in calls for x in api.tensors_in((args[1:], kwargs))}
        self.given = sum(x.untyped_storage().nbytes() for x in others.values())
        make_adapters_traceable(traced)
        tracer = Tracer(any_sizes=False)
        self.graphs = [_graph_of(tracer, *call) for call in calls]

    def _parts_under(self, ep: int, tp: int) -> tuple[dict[nn.Parameter, int], set[nn.Parameter]]:
        """The bytes of each parameter's part, and the experts'."""
        layouts = (self._tp(tp).layouts if tp > 1 else {}) | (self._ep(ep).layouts if ep > 1 else {})
        split = {getattr(*slot): layout.over for slot, layout in layouts.items() if layout.axis is not None}
        parts = {x: x.nbytes // {"ep": ep, "tp": tp}.get(split.get(x, ""), 1) for x in self._model.parameters()}
        for layer, how in self._formats.items():
            weight: Any = layer.weight
            parts[weight] = int(parts[weight] * how.bits() / (8 * weight.itemsize))
            if layouts.get((layer, "weight"), tp_plan.WHOLE).axis == 1:
                four_bits.check_columns("a rowwise layer", layer, how, tp)
        return parts, {x for x, axis in split.items() if axis == "ep"}

    def holdings(self, sizes: Mapping[str, int]) -> Holdings:
        """Raises the `ValueError` that `shard` would."""
        fsdp, ep, cp, tp = (sizes.get(axis, 1) for axis in ("fsdp", "ep", "cp", "tp"))
        if cp > 1:
            cp_plan.resolve(self._model, self._stacks)
        parts, experts = self._parts(ep, tp)
        blocks = [sum(map(parts.__getitem__, block.parameters())) for block in self._blocks]
        total, whole = sum(parts.values()), sum(parts[x] for x in self.heads if not x.requires_grad)
        trained = {x: size // fsdp for x, size in parts.items() if x.requires_grad}
        return Holdings(
            whole + (total - whole) // fsdp + sum(x.nbytes for x in self._model.buffers()),
            sum(trained.values()),
            sum(trained.get(x, 0) for x in experts),
            max(blocks),
            sum(blocks),
            total - whole - sum(blocks),
            sum(layer.style.startswith("rowwise") for layer in self._tp(tp).layers) if tp > 1 else 0,
        )


def _calls_of_blocks(model: nn.Module, inputs: Mapping[str, Tensor]) -> list[tuple[nn.Module, Any, Any]]:
    """Runs the model's own forward up to its last block, and none of the blocks."""
    calls: list[tuple[nn.Module, Any, Any]] = []

    def note(block: nn.Module, is_last: bool, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        calls.append((block, (calls[0][1][0] if calls else hidden, *args), kwargs))
        if is_last:
            raise _Reached
        return calls[0][1][0]

    blocks = structure_of(model)[0]
    last = {name.rpartition(".")[0]: block for name, block in blocks.items()}
    for block in blocks.values():
        vars(block).update(forward=functools.partial(note, block, block in last.values()), gradient_checkpointing=False)
    for config in (
        module.config for module in model.modules() if hasattr(getattr(module, "config", None), "use_cache")
    ):
        config.use_cache = False  # type: ignore[union-attr]
    with contextlib.suppress(_Reached), torch.no_grad(), api.imagined_tensors():
        model(**{name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in inputs.items()})
    if not calls:
        raise ValueError(f"{type(model).__name__} calls none of its blocks on these inputs. Omit memory=.")
    return calls


def _graph_of(tracer: Tracer, block: nn.Module, args: Any, kwargs: Any) -> tuple[Lowered, tuple[int, ...]]:
    """With its sizes."""
    for module in block.modules():
        for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, _on_the_cpu(x))
    (hidden, *args), kwargs = api.map_instances(Tensor, _on_the_cpu, (args, kwargs))
    try:
        with torch.enable_grad(), torch.autocast("cpu", hidden.dtype, enabled=hidden.itemsize == 2):
            variants, arguments = tracer.trace(block, hidden.requires_grad_(), args, kwargs)
    except CompileError as error:
        raise ValueError(f"memory= needs blocks that are one graph each: omit it. {error.__cause__ or error}") from None
    return variants.lowered, tuple(arguments[n] for n in variants.convention.sizes)
