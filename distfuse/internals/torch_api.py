"""The private names of torch that running a plan needs. They import quickly."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda, _reinterpret_tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["OpOverload", "empty_on_current_gpu", "reinterpret", "tree_leaves", "tree_map"]

# (shape, strides, dtype), without the dispatcher: a third of the time of torch.empty_strided.
empty_on_current_gpu = _empty_strided_cuda
# (tensor, shape, strides, offset from the tensor's own): the same memory, in a tensor that autograd sees as unrelated.
# Like the one above, it takes only plain tuples.
reinterpret = _reinterpret_tensor
# How many tensors and Python objects hold the storage with this `storage_identity`.
storage_uses = torch._C._storage_Use_Count
# The same memory, in a tensor with no history and a version of its own: half the time of `detach`.
alias = operator.attrgetter("data")
# `version_of` a tensor that was not made in inference mode.
counted_version = operator.attrgetter("_version")
# In backward: whether the graph is being retained.
keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
# Whether this code runs under `torch.func.grad`, `vmap` or the like.
is_transformed = torch._C._are_functorch_transforms_active
# The dictionaries of a module that hold the hooks around its call.
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Those that hold the hooks around every module's call.
GLOBAL_HOOKS = tuple(getattr(torch.nn.modules.module, f"_global{name}") for name in CALL_HOOKS)
# The method that DataParallel calls on each module, outermost first, to copy it.
REPLICATE = "_replicate_for_data_parallel"
# A decorator like `torch.compiler.disable`, which imports Dynamo only when its function is called.
untraced = torch._disable_dynamo
# Context managers.
without_autocast = torch._C._DisableAutocast
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
_NOTHING = contextlib.nullcontext()


def raw_stream(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def keep_gpu_busy() -> None:
    """For about two milliseconds."""
    torch.cuda._sleep(4_000_000)


def current_gpu() -> int:
    return torch._C._cuda_getDevice()


def on_device(device: torch.device) -> Any:
    """A context in which the device is the current one. It costs next to nothing if that is so already."""
    index = device.index
    return _NOTHING if index is None or current_gpu() == index else torch.cuda.device(index)


def storage_identity(tensor: torch.Tensor) -> int:
    """Equal for tensors that share a storage object, fake ones included."""
    return tensor.untyped_storage()._cdata


def storage_owners(tensor: torch.Tensor) -> int:
    """How many tensors hold this one's storage."""
    storage = tensor.untyped_storage()
    return storage_uses(storage._cdata) - 1  # The Python object of the storage holds it too.


def carries_tangents(things: Any) -> bool:
    """Whether forward-mode autodiff follows one of these."""
    forward = torch.autograd.forward_ad
    return forward._current_level >= 0 and any(
        isinstance(x, torch.Tensor) and forward.unpack_dual(x).tangent is not None for x in things
    )


def apply_function(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply`, without its search of the arguments for what `torch.func` has left behind."""
    if is_transformed():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def is_batched(thing: Any) -> bool:
    """Whether it is a tensor that stands for many, under either of torch's two vmaps."""
    tests = torch._C._functorch.is_batchedtensor, torch._C._functorch.is_legacy_batchedtensor
    return isinstance(thing, torch.Tensor) and any(test(thing) for test in tests)


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def tensors_guard(tensors: list[torch.Tensor]) -> Callable[[], bool]:
    """Whether these still have the type, device, dtype, shape, strides and need of a gradient that they have now."""
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guards.check, *tensors)


def release_saved_tensors(ctx: Any) -> None:
    """Let go of what a node saved, unless the graph is being retained."""
    ctx.maybe_clear_saved_tensors()


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, in a tensor that does not keep it from being freed. That is safe in a CUDA graph's pool."""
    storage = tensor.untyped_storage()
    lent = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(lent, tensor.storage_offset(), tensor.shape, tensor.stride())


def stand_in(
    shape: Sequence[int], strides: Sequence[int], offset: Any, like: torch.Tensor, requires_grad: bool
) -> torch.Tensor:
    """A plain tensor that has all but its memory: for guards and tracing to look at, and never for a kernel."""
    tiny = torch.empty(1, dtype=like.dtype, device=like.device)
    return reinterpret(tiny, tuple(shape), tuple(strides), offset).requires_grad_(requires_grad)


def copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Of floating-point tensors, in a few launches."""
    with torch.no_grad():
        return list(torch._foreach_mul(tensors, 1)) if tensors else []


def autograd_tracks() -> bool:
    """False in a custom function's forward, even if that turns gradients on: its results get another history."""
    return torch.is_grad_enabled() and torch._C._is_fwd_grad_enabled()


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """For `__torch_dispatch__`. Leaving the mode would otherwise bring back autograd and the tracking of views."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype in which autocast has products run on this tensor's device, if it is on."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else None


def scaled_mm(a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor) -> torch.Tensor:
    """The tensor cores' own sums are 0.5% off over 28,672 terms, where rounding the operands to FP8 costs 4%."""
    return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16, use_fast_accum=True)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def saved_tensors_are_hooked() -> bool:
    """As under activation checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def version_of(tensor: torch.Tensor) -> int:
    """Counts the writes in place, except those through `.data` and those of fused optimizers and collectives."""
    return 0 if tensor.is_inference() else tensor._version


def wrapper_tensor(cls: type, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape, strides and a dtype, but no data."""
    geometry = {"strides": like.stride(), "storage_offset": like.storage_offset()}
    return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device, **geometry)  # type: ignore[arg-type]
