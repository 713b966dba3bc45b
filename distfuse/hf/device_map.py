"""Keeps the hooks of accelerate's `device_map` out of the graphs.

It replaces the `forward` of every module with weights by one that first moves the arguments to their device. Traced,
that gives each block a graph, which may span two GPUs. So a hook is *lifted*: the module gets its `forward` back and
keeps `_hf_hook`, which its compiled forward runs around the region. Inside a region, hooks have nothing to move.
"""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from typing import Any

from torch import nn

from distfuse.hf.structure import is_called

_HOOK, _WRAPPED = "_hf_hook", "_old_forward"


def lift_hook(module: nn.Module) -> None:
    """Unless it does more than to move arguments, or someone has wrapped it since."""
    own = vars(module)
    hook, wrapper = own.get(_HOOK), getattr(own.get("forward"), "func", None)
    moves = type(hook).__name__ == "AlignDevicesHook" and not (hook.offload or hook.no_grad)  # type: ignore[union-attr]
    if moves and getattr(wrapper, "__module__", None) == "accelerate.hooks" and is_called(module):
        own["forward"] = own.pop(_WRAPPED)
        if own["forward"] == types.MethodType(type(module).forward, module):
            del own["forward"]


def is_lifted(module: nn.Module) -> bool:
    return _HOOK in module.__dict__ and _WRAPPED not in module.__dict__


def on_its_device(module: Any, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    if not is_lifted(module):
        return run(args, kwargs)
    hook = module._hf_hook
    return hook.post_forward(module, run(*hook.pre_forward(module, *args, **kwargs)))


def _placing(module: nn.Module) -> list[Any]:
    hooks = [vars(part)[_HOOK] for part in module.modules() if is_lifted(part)]
    return [hook for hook in hooks if hook.execution_device is not None]


def spans_devices(module: nn.Module) -> bool:
    return len({str(hook.execution_device) for hook in _placing(module)}) > 1


def is_offloaded(module: nn.Module) -> bool:
    hooks = [vars(part)[_HOOK] for part in module.modules() if _HOOK in vars(part)]
    return any(getattr(each, "offload", False) for hook in hooks for each in getattr(hook, "hooks", [hook]))


def move_arguments_at(module: nn.Module) -> None:
    """For a module on one device, so that the hooks below it need not run."""
    if (hooks := _placing(module)) and _WRAPPED not in vars(module):
        own = vars(module).setdefault(_HOOK, copy.copy(hooks[-1]))
        own.execution_device = hooks[-1].execution_device


def drop_hooks(region: nn.Module, keeping_its_own: bool) -> None:
    for part in region.modules():
        if is_lifted(part) and not (keeping_its_own and part is region):
            del vars(part)[_HOOK]
