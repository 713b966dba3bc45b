"""Compiles a module in place: each kind of repeated block once, the step around them, and its parts by themselves."""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from distfuse.capture.backend import Backend
from distfuse.capture.budget.sizes import BudgetError
from distfuse.capture.heads import HeadCompiler, LazyHead, OpaqueHead
from distfuse.capture.log import LOG, CompileLog
from distfuse.capture.loops import loops_over_an_argument
from distfuse.capture.region import Region
from distfuse.compile.target import target_for
from distfuse.hf.blocks import Collecting, InsideCheckpoint, checkpoints_itself, without_unasked_weights
from distfuse.hf.budget import call_within_budget
from distfuse.hf.device_map import drop_hooks, is_lifted, lift_hook, move_arguments_at, spans_devices
from distfuse.hf.early_loss import patch_training_step
from distfuse.hf.flash import FlashAsSdpa, asks_for_flash, sdpa_would_differ
from distfuse.hf.forwards import OWN_FORWARD, BlockForward, CompiledForward, HeadForward, restore_forward, take_forward
from distfuse.hf.four_bits import make_four_bits_traceable
from distfuse.hf.kv_cache import WithoutCache, number_of, only_fills
from distfuse.hf.obstacles import DATA_PARALLEL, FLASH, ZERO_3, is_partitioned, is_replicated, obstacle_in
from distfuse.hf.padding import call_model
from distfuse.hf.recurrent import make_loops_traceable
from distfuse.hf.steps import StepForward, step_region
from distfuse.hf.structure import blocks_of, heads_of, linears_of, step_roots
from distfuse.hf.trl_trainers import patch_for_trl
from distfuse.hf.vision import make_towers_traceable
from distfuse.hf.walks import forget_walks, remember_walks
from distfuse.internals.torch_api import REPLICATE
from distfuse.mesh.layers import COMPILER

_LINEAR = nn.Linear.forward


def compile_module(model: nn.Module, log: CompileLog) -> None:
    if log.memory is not None and (not any(map(blocks_of, model.modules())) or spans_devices(model)):
        raise ValueError(
            f"memory= needs a model with repeated blocks on one device: omit it for {type(model).__name__}"
        )
    if log.precision == "fp8":
        for device in {weight.device for weight in model.parameters() if weight.is_cuda}:
            target_for(device, fp8=True)  # Refuses an older GPU now, and not in the first step.
    if log.memory is not None and any("ep_share" in vars(module) for module in model.modules()):
        raise BudgetError("memory= cannot plan for the rows that ep sends: omit it, and use activation checkpointing")
    _uncompile(model)
    regions = _Regions(log, not any(map(_is_sharded, model.modules())), FlashAsSdpa(log))
    if reason := ZERO_3 if is_partitioned(model) else DATA_PARALLEL if is_replicated(model) else None:
        log.give_up(type(model).__name__, reason)
    else:
        _drop_hub_kernels(model)
        _install_regions(model, regions)
    regions.run_lifted_hooks(model)
    for path, module in model.named_modules():
        vars(module)[LOG] = log
        if compiled := isinstance(forward := vars(module).get("forward"), CompiledForward):
            log.forwards[module] = path or type(module).__name__, weakref.ref(forward)  # type: ignore[arg-type]
        if compiled or module is model:
            vars(module)[REPLICATE] = functools.partial(_replicate, module)
    for layer in (x for head in heads_of(model) for x in head.modules() if hasattr(x, "tp_share")):
        vars(layer)[COMPILER] = HeadCompiler(log)
    make_adapters_traceable(model)
    make_four_bits_traceable()
    make_loops_traceable(model)
    make_towers_traceable(model)
    if "transformers" in sys.modules:
        patch_training_step()
        patch_for_trl(compile_module)


def _install_regions(model: nn.Module, regions: _Regions) -> None:
    log, has_blocks, roots = regions.log, any(map(blocks_of, model.modules())), step_roots(model)
    # FSDP swaps its parameters at every step, from hooks on the blocks.
    in_steps = regions.owns_weights and not obstacle_in(model) and not sdpa_would_differ(model)
    heads = {layer for head in heads_of(model) for layer in linears_of(head)}
    parts = [*_parts(model, "", heads, roots * in_steps, log)] if has_blocks else [("", model, "model")]
    if has_blocks and log.precision == "fp8":
        log.declined["FP8 is for the blocks' linears: attention, the head and other layers keep their precision"] = None
    if has_blocks and spans_devices(model):
        log.outside[f"the code around the parts of {type(model).__name__}, as device_map spreads them"] = None
    obstacles = {module: reason for _, module, _ in parts if (reason := obstacle_in(module))}
    # A block that is not ours would be recomputed with flash-attn, after a forward with sdpa.
    if asks_for_flash(model) and (obstacles or sdpa_would_differ(model)):
        regions.flash.is_off = True
        reason = next(iter(obstacles.values()), FLASH)
        obstacles = {module: reason for _, module, _ in parts if asks_for_flash(module)} | obstacles
    if has_blocks:
        for root in roots:
            if in_steps:
                move_arguments_at(root)
            regions.install("step" if in_steps else "root", root)
    for path, module, role in parts:
        if module in obstacles:
            log.give_up(type(module).__name__, obstacles[module])
        elif role == "head" and "forward" in vars(module):
            log.outside[f"{path} (it has a forward of its own)"] = None
        else:
            move_arguments_at(module)
            # A step's guard is cheaper if its blocks hold no objects of their own.
            drop_hooks(module, keeping_its_own=not (in_steps and role.endswith("block")))
            regions.install(role, module)
    if has_blocks and regions.owns_weights:
        remember_walks(model)


def _uncompile(model: nn.Module) -> None:
    for module in model.modules():
        forget_walks(module)
        lift_hook(module)  # It may have come after an earlier `jit`.
        restore_forward(module)
        if getattr(vars(module).get(REPLICATE), "func", None) is _replicate:
            del vars(module)[REPLICATE]


def _give_up_on(model: nn.Module, reason: str) -> None:
    """For what happens to a model after `jit`."""
    log = vars(model)[LOG]
    log.give_up(type(model).__name__, reason)
    for module in model.modules():
        log.forwards.pop(module, None)
    _uncompile(model)
    _Regions(log, False, FlashAsSdpa(log)).run_lifted_hooks(model)


def _replicate(module: nn.Module) -> nn.Module:
    """A replica gets the module's attributes, so its compiled forward would run on the first GPU's weights."""
    if any(isinstance(vars(part).get("forward"), CompiledForward) for part in module.modules()):
        _give_up_on(module, DATA_PARALLEL)
    return getattr(type(module), REPLICATE)(module)


@dataclass(eq=False)
class _Regions:
    """Those of one model and its copies. Modules of one class share theirs."""

    log: CompileLog
    owns_weights: bool
    flash: FlashAsSdpa
    known: dict[object, Region] = field(default_factory=dict)

    def install(self, role: str, module: nn.Module) -> None:
        forward = vars(module)["forward"] = self._forward(role, module, take_forward(module))
        forward.remake = functools.partial(self._forward, role)
        forward.enter = self._enter if role in ("step", "root", "model") else None

    def run_lifted_hooks(self, model: nn.Module) -> None:
        for module in filter(is_lifted, model.modules()):
            if not isinstance(vars(module).get("forward"), CompiledForward):
                self.install("uncompiled", module)

    def _enter(self, forward: CompiledForward, args: Any, kwargs: Any) -> Any:
        if is_partitioned(forward.module):
            own = vars(forward.module).get(OWN_FORWARD)
            _give_up_on(forward.module, ZERO_3)
            return own(*args, **kwargs) if own else forward.run_eagerly(args, kwargs)
        run = functools.partial(self.flash.call_model, forward.module, forward.run)
        if self.log.memory is not None:
            run = functools.partial(call_within_budget, self.log, forward, run)
        return call_model(self.log, forward, run, args, kwargs)

    def _forward(self, role: str, module: nn.Module, eager: Callable[..., Any]) -> CompiledForward:
        log, name, stacked = self.log, type(module).__name__, role in ("block", "lone block")
        if role in ("root", "uncompiled"):
            return CompiledForward(module, eager, eager)
        if role == "step":
            return StepForward(module, eager, step_region(eager, name, log))
        if role == "head" and eager is _LINEAR:
            return HeadForward(module, eager, LazyHead(log))
        if (key := (eager, type(module))) not in self.known:
            replays = self.owns_weights and not stacked  # Blocks replay together, in their step.
            fp8 = log.precision == "fp8" and (stacked or role == "model")
            backend = Backend(log, name, self.owns_weights, replays, excused=only_fills, fp8=fp8)
            traced = without_unasked_weights(eager) if stacked else eager
            self.known[key] = Region(traced, name, log, backend, evaluates=role != "model")
        compiled: Callable[..., Any] = self.known[key]
        if role == "head":
            return HeadForward(module, eager, OpaqueHead(compiled, log))
        if stacked or number_of(module) is not None or checkpoints_itself(eager):
            compiled = cache = WithoutCache(compiled, eager, module, log)
            compiled = Collecting(compiled, any(part._forward_hooks for part in module.modules()))
            compiled = functools.partial(self.flash.call_block, compiled)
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
            blocks_of(part) or part in heads or loops_over_an_argument(inspect.unwrap(type(part).forward))
            for part in child.modules()
        ):
            yield from _parts(child, inside, heads, roots, log)
        elif any(isinstance(part, nn.Embedding) for part in child.modules()):
            log.outside.update({} if in_step else {f"{inside} (an embedding lookup)": None})
        elif next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower():
            yield inside, child, "layer"
