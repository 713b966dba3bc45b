"""Compiles a module in place, in regions: each kind of repeated block once, and what stands beside the blocks."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.heads import LazyHead, OpaqueHead
from distfuse.capture.log import LOG, CompileLog
from distfuse.capture.region import Region
from distfuse.hf.blocks import Collecting, InsideCheckpoint, checkpoints_itself
from distfuse.hf.early_loss import patch_training_step
from distfuse.hf.kv_cache import WithoutCache, number_of, only_fills
from distfuse.hf.shortcuts import Shortcuts
from distfuse.hf.structure import blocks_of, heads_of
from distfuse.hf.walks import forget_walks, remember_walks
from distfuse.internals.torch_api import apply_function, is_transformed


class CompiledForward:
    """Stands in a module's `forward`. A copy of the module shares its graphs; a pickled one loads uncompiled."""

    def __init__(
        self,
        module: nn.Module,
        eager: Callable[..., Any],
        compiled: Callable[..., Any],
        shortcuts: Shortcuts | None = None,
    ) -> None:
        self.module, self.eager, self.compiled, self.shortcuts = module, eager, compiled, shortcuts

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.eager(self.module, *args, **kwargs)
        if self.shortcuts and args:  # It is one of several blocks.
            if _lacks_a_gradient(args[0]):
                args = (_as_in_later_blocks(args[0], self.module), *args[1:])
            if (result := self.shortcuts.take(self.module, args, kwargs)) is not None:
                return result
        return self.compiled(self.module, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(self.eager, self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(vars(self.module).get(_OWN_FORWARD) or self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledForward:
        return CompiledForward(copy.deepcopy(self.module, memo), self.eager, self.compiled, self.shortcuts)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.eager, self.module)


_OWN_FORWARD = "_distfuse_own_forward"


def _call_own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a module whose `forward` was replaced on the instance, as accelerate's hooks do."""
    return getattr(module, _OWN_FORWARD)(*args, **kwargs)


def compile_module(model: nn.Module, log: CompileLog) -> None:
    for module in model.modules():
        _restore(module)
    _drop_hub_kernels(model)
    owns_weights = not any(map(_is_sharded, model.modules()))
    regions: dict[object, Shortcuts] = {}

    def install(module: nn.Module, block: bool = False, head: bool = False) -> None:
        eager = type(module).forward
        if "forward" in vars(module):
            vars(module)[_OWN_FORWARD], eager = module.forward, _call_own_forward
        if (key := (eager, type(module))) not in regions:
            regions[key] = Shortcuts(Region(eager, type(module).__name__, log, owns_weights, only_fills))
        compiled: Callable[..., Any] = regions[key] if block and owns_weights else regions[key].region
        if head:
            compiled = OpaqueHead(compiled, log)
        elif block or number_of(module) is not None or checkpoints_itself(eager):
            compiled = WithoutCache(compiled, eager, module, log)
            compiled = Collecting(compiled, any(part._forward_hooks for part in module.modules()))
            compiled = InsideCheckpoint(compiled, eager) if checkpoints_itself(eager) else compiled
        vars(module)["forward"] = CompiledForward(module, eager, compiled, regions[key] if block else None)

    if not any(map(blocks_of, model.modules())):
        install(model)
    else:
        heads = heads_of(model)
        for path, module, block in _parts(model, "", heads, log):
            if module in heads and type(module).forward is nn.Linear.forward and "forward" not in vars(module):
                vars(module)["forward"] = CompiledForward(module, nn.Linear.forward, LazyHead(log))
            elif module in heads and "forward" in vars(module):
                log.outside[f"{path} (it has a forward of its own)"] = None
            else:
                install(module, block, module in heads)
        if owns_weights:  # FSDP swaps its parameters at every step.
            remember_walks(model)
    for path, module in model.named_modules():
        vars(module)[LOG] = log
        if isinstance(forward := vars(module).get("forward"), CompiledForward):
            log.forwards[module] = path or type(module).__name__, weakref.ref(forward)
    make_adapters_traceable(model)
    if "transformers" in sys.modules:
        patch_training_step()


def make_adapters_traceable(model: nn.Module) -> None:
    if "peft.tuners.lora.layer" in sys.modules:
        from distfuse.hf.adapters import make_traceable

        make_traceable(model)


def _restore(module: nn.Module) -> None:
    forget_walks(module)
    forward = vars(module).get("forward")
    if isinstance(forward, CompiledForward) or getattr(forward, "func", None) is _call_own_forward:  # Or unpickled.
        del vars(module)["forward"]
        if _OWN_FORWARD in vars(module):
            vars(module)["forward"] = vars(module).pop(_OWN_FORWARD)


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
    module: nn.Module, path: str, heads: set[nn.Module], log: CompileLog
) -> Iterator[tuple[str, nn.Module, bool]]:
    """The modules to compile, and whether each is one of several blocks. The code that strings them together is not."""
    if not (blocks := blocks_of(module)):
        log.outside[f"the code of {type(module).__name__}.forward around its parts"] = None
    for name, child in module.named_children():
        inside = f"{path}.{name}".lstrip(".")
        if name in blocks:
            yield inside, child, len(module) > 1  # type: ignore[arg-type]
        elif child in heads:
            yield inside, child, False
        elif isinstance(child, nn.ModuleList | nn.ModuleDict) or any(
            blocks_of(part) or part in heads for part in child.modules()
        ):
            yield from _parts(child, inside, heads, log)
        elif any(isinstance(part, nn.Embedding) for part in child.modules()):
            log.outside[f"{inside} (an embedding lookup)"] = None
        elif next(child.parameters(), None) is not None or "norm" in type(child).__name__.lower():
            yield inside, child, False


def _lacks_a_gradient(hidden: Any) -> bool:
    return (
        type(hidden) is Tensor and not hidden.requires_grad and hidden.is_floating_point() and torch.is_grad_enabled()
    )


def _as_in_later_blocks(hidden: Tensor, block: nn.Module) -> Tensor:
    """Ask for a gradient that nobody reads: one more product in backward is cheaper than a graph for one block."""
    if is_transformed() or not _trains(block):
        return hidden
    return apply_function(_Unread, hidden, torch.empty(0, requires_grad=True))


def _trains(module: nn.Module) -> bool:
    """`parameters()` takes several times as long, to make names."""
    own = any(parameter is not None and parameter.requires_grad for parameter in module._parameters.values())
    return own or any(part is not None and _trains(part) for part in module._modules.values())


class _Unread(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, hidden: Tensor, _anchor: Tensor) -> Tensor:
        return hidden.detach()

    @staticmethod
    def backward(_ctx: Any, _grad: Tensor) -> tuple[None, None]:
        return None, None
