"""Compiles a module in place: each kind of repeated block once, the step around them, and its parts by themselves."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from distfuse.capture.backend import Backend
from distfuse.capture.heads import LazyHead, OpaqueHead
from distfuse.capture.log import LOG, CompileLog
from distfuse.capture.region import Region
from distfuse.hf.blocks import Collecting, InsideCheckpoint, checkpoints_itself
from distfuse.hf.early_loss import patch_training_step
from distfuse.hf.forwards import BlockForward, CompiledForward, HeadForward, restore_forward, take_forward
from distfuse.hf.kv_cache import WithoutCache, number_of, only_fills
from distfuse.hf.steps import StepForward, step_region
from distfuse.hf.structure import blocks_of, heads_of, step_roots
from distfuse.hf.walks import forget_walks, remember_walks

_LINEAR = nn.Linear.forward


def compile_module(model: nn.Module, log: CompileLog) -> None:
    for module in model.modules():
        forget_walks(module)
        restore_forward(module)
    _drop_hub_kernels(model)
    regions = _Regions(log, owns_weights=not any(map(_is_sharded, model.modules())))
    if not any(map(blocks_of, model.modules())):
        regions.install("model", model)
    else:
        # FSDP swaps its parameters at every step, from hooks on the blocks.
        roots = step_roots(model) if regions.owns_weights else []
        for path, module, role in _parts(model, "", heads_of(model), roots, log):
            if role == "head" and "forward" in vars(module):
                log.outside[f"{path} (it has a forward of its own)"] = None
            else:
                regions.install(role, module)
        for root in roots:
            regions.install("step", root)
        if regions.owns_weights:
            remember_walks(model)
    for path, module in model.named_modules():
        vars(module)[LOG] = log
        if isinstance(forward := vars(module).get("forward"), CompiledForward):
            log.forwards[module] = path or type(module).__name__, weakref.ref(forward)
    make_adapters_traceable(model)
    if "transformers" in sys.modules:
        patch_training_step()


@dataclass(eq=False)
class _Regions:
    """Those of one model and its copies. Modules of one class share theirs."""

    log: CompileLog
    owns_weights: bool
    known: dict[object, Region] = field(default_factory=dict)

    def install(self, role: str, module: nn.Module) -> None:
        forward = vars(module)["forward"] = self._forward(role, module, take_forward(module))
        forward.remake = functools.partial(self._forward, role)

    def _forward(self, role: str, module: nn.Module, eager: Callable[..., Any]) -> CompiledForward:
        log, name, stacked = self.log, type(module).__name__, role in ("block", "lone block")
        if role == "step":
            return StepForward(module, eager, step_region(eager, name, log))
        if role == "head" and eager is _LINEAR:
            return HeadForward(module, eager, LazyHead(log))
        if (key := (eager, type(module))) not in self.known:
            replays = self.owns_weights and not stacked  # Blocks replay together, in their step.
            backend = Backend(log, name, self.owns_weights, replays, excused=only_fills)
            self.known[key] = Region(eager, name, log, backend, evaluates=role != "model")
        compiled: Callable[..., Any] = self.known[key]
        if role == "head":
            return HeadForward(module, eager, OpaqueHead(compiled, log))
        if stacked or number_of(module) is not None or checkpoints_itself(eager):
            compiled = cache = WithoutCache(compiled, eager, module, log)
            compiled = Collecting(compiled, any(part._forward_hooks for part in module.modules()))
            compiled = InsideCheckpoint(compiled, eager) if checkpoints_itself(eager) else compiled
            if stacked:
                return BlockForward(module, eager, compiled, cache, role == "block")
        return CompiledForward(module, eager, compiled)


def make_adapters_traceable(model: nn.Module) -> None:
    if "peft.tuners.lora.layer" in sys.modules:
        from distfuse.hf.adapters import make_traceable

        make_traceable(model)


def _drop_hub_kernels(model: nn.Module) -> None:
    """transformers sets each layer's `forward` for them at every change between `train()` and `eval()`, over ours."""
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            module.reset_kernels()  # type: ignore[operator]


def _is_sharded(module: nn.Module) -> bool:
    """FSDP frees and refills its parameters' memory, which must therefore stay where it is."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def _parts(
    module: nn.Module, path: str, heads: set[nn.Module], roots: list[nn.Module], log: CompileLog
) -> Iterator[tuple[str, nn.Module, str]]:
    """The modules that are compiled each by itself when they do not run in a whole step, with their roles."""
    blocks, in_step = blocks_of(module), any(module in set(root.modules()) for root in roots)
    if not blocks and not in_step:
        log.outside[f"the code of {type(module).__name__}.forward around its parts"] = None
    for name, child in module.named_children():
        inside = f"{path}.{name}".lstrip(".")
        if name in blocks:
            yield inside, child, "block" if len(module) > 1 else "lone block"  # type: ignore[arg-type]
        elif child in heads:
            yield inside, child, "head"
        elif isinstance(child, nn.ModuleList | nn.ModuleDict) or any(
            blocks_of(part) or part in heads for part in child.modules()
        ):
            yield from _parts(child, inside, heads, roots, log)
        elif any(isinstance(part, nn.Embedding) for part in child.modules()):
            log.outside.update({} if in_step else {f"{inside} (an embedding lookup)": None})
        elif next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower():
            yield inside, child, "layer"
