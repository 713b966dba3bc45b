"""The functions in which transformers' recurrent layers loop over the tokens, and what is traced in their place.

Two are known by name and become library ops, once they have given the same results on a sample. Any other stays one
call. The stand-ins take transformers' own parameters.
"""

from __future__ import annotations

import functools
import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distfuse.capture.log import FallbackWarning
from distfuse.capture.loops import as_one_call, loops_over_a_size, method_as_one_call
from distfuse.capture.recurrences import causal_convolution, delta_rule
from distfuse.compile.library.table import private_autograd, widened
from distfuse.compile.verifying.comparing import TOLERANCE
from distfuse.hf.outlining import calls_its_object, with_its_loop_apart
from distfuse.hf.patches import while_traced
from distfuse.internals.comptime_api import trace_instead
from distfuse.internals.torch_api import tree_leaves, without_autocast

_SAMPLE = 2, 75  # Rows and length: a few chunks, the last one short.


def _convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    out = widened(causal_convolution(hidden_states.mT, weight.T, kwargs.get("seq_idx")))
    out = out if bias is None else out + bias
    return (out if activation is None else F.silu(out)).to(hidden_states.dtype).mT


def _sample_of_convolution(given: dict[str, Any]) -> dict[str, Any] | None:
    if given["activation"] not in (None, "silu", "swish") or given["dilation"] != 1:
        return None
    channels, width = map(int, given["weight"].shape)
    shapes = {"hidden_states": (_SAMPLE[0], channels, _SAMPLE[1]), "weight": (channels, width), "bias": (channels,)}
    return shapes | {"activation": given["activation"]}


def _apply_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    (rows, length, heads, size_v), size = value.shape, key.shape[3]
    q, k, g = widened(query), widened(key), widened(g)
    if use_qk_l2norm_in_kernel:
        q, k = [x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k)]
    q, k = [x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3) for x in (q * size**-0.5, k)]
    if (starts := kwargs.get("cu_seqlens")) is not None:
        g = g.masked_fill((torch.arange(length, device=g.device)[:, None] == starts).any(1, keepdim=True), -math.inf)
    q, k, v = [x.to(query.dtype).transpose(1, 2) for x in (q, k, value)]
    wide = torch.promote_types(query.dtype, torch.float32)
    initial = None if initial_state is None else initial_state.to(wide).flatten(2)
    results = delta_rule(q, k, v, g.to(wide), beta.to(wide), initial, output_final_state)
    return results[0].transpose(1, 2), results[1].view(rows, heads, size, size_v) if output_final_state else None


def _sample_of_delta_rule(given: dict[str, Any]) -> dict[str, Any] | None:
    has_states = given["initial_state"] is not None or given["output_final_state"]
    if given.get("cu_seqlens") is not None and (has_states or len(given["query"]) != 1):
        return None  # Each sequence would have a state of its own.
    size, size_v = int(given["key"].shape[3]), int(given["value"].shape[3])
    heads = 2 * int(given["value"].shape[2] // given["key"].shape[2])
    shapes: dict[str, Any] = {
        "query": (*_SAMPLE, 2, size),
        "key": (*_SAMPLE, 2, size),
        "value": (*_SAMPLE, heads, size_v),
    }
    shapes |= {"g": (*_SAMPLE, heads), "beta": (*_SAMPLE, heads), "initial_state": (_SAMPLE[0], heads, size, size_v)}
    return shapes | {name: given[name] for name in ("output_final_state", "use_qk_l2norm_in_kernel")}


# By transformers' name: the stand-in, and for a call that it can take, the options and the shapes of a sample.
_KNOWN: dict[str, tuple[Any, Any]] = {
    "causal_conv1d_fn": (_convolve, _sample_of_convolution),
    "torch_chunk_gated_delta_rule": (_apply_delta_rule, _sample_of_delta_rule),
}
# What keeps an argument's random numbers in its range.
_RANGES: dict[str, Callable[[Tensor], Tensor]] = {
    "g": lambda x: -x.exp() / 32,
    "beta": torch.sigmoid,
    "key": lambda x: x * x.shape[-1] ** -0.5,
}


def make_loops_traceable(model: nn.Module) -> None:
    """In each file that one of its layers comes from."""
    for home in {type(module).__module__ for module in model.modules()} & sys.modules.keys():
        for name, thing in list(vars(sys.modules[home]).items()) if home.partition(".")[0] != "torch" else ():
            if isinstance(thing, nn.Module) and type(thing).__name__ == "Func":
                _make_kernel_traceable(name, type(thing))
            elif inspect.isfunction(thing) and thing.__module__ == home and (found := _stand_in(name, thing)):
                while_traced(sys.modules[home], name, found)
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "builtins"):
            _make_methods_traceable(kind)


@functools.cache
def _make_methods_traceable(kind: type) -> None:
    for name, method in list(vars(kind).items()):
        inner = inspect.unwrap(method) if inspect.isfunction(method) and not name.startswith("__") else None
        if not inspect.isfunction(inner) or not loops_over_a_size(inner):
            continue
        if inner is method and not calls_its_object(method) and (found := method_as_one_call(method)):
            while_traced(kind, name, found)
        elif found := with_its_loop_apart(inner):
            trace_instead(inner, found)


def _make_kernel_traceable(name: str, kind: Any) -> None:
    """With the package `kernels` installed, such a function is the one object of a class of its own."""
    function = inspect.getclosurevars(kind.forward).nonlocals.get("func")
    if inspect.isfunction(function) and (found := _stand_in(name, function)):
        while_traced(kind, "forward", lambda _self, *args, **kwargs: found(*args, **kwargs))


@functools.cache
def _stand_in(name: str, function: Any) -> Callable[..., Any] | None:
    """transformers' own wrapper only looks for another package's kernel."""
    if function.__code__.co_filename == while_traced.__code__.co_filename:
        return None
    plain = inspect.unwrap(function, stop=lambda x: not x.__code__.co_filename.endswith("hub_kernels.py"))
    otherwise = as_one_call(function, plain) if loops_over_a_size(plain) else None
    if name not in _KNOWN:
        return otherwise
    ours, sample_of = _KNOWN[name]
    defaults = _defaults(ours)
    if _defaults(plain) != defaults[: len(_defaults(plain))] or not _defaults(plain):
        return otherwise
    number, otherwise = len(_PLAIN), otherwise or function
    _PLAIN.append((name, plain))

    def traced(*args: Any, **kwargs: Any) -> Any:
        given = dict(defaults) | dict(zip(dict(defaults), args)) | kwargs
        tensors = [(key, x) for key, x in given.items() if isinstance(x, Tensor)]
        if (sample := sample_of(given)) is not None and all([not hasattr(x, "placements") for _, x in tensors]):
            dtypes = tuple([(key, x.dtype) for key, x in tensors])
            if _agrees_when_traced(number, tuple(sample.items()), dtypes, tensors[0][1].device):
                return ours(*args, **kwargs)
        return otherwise(*args, **kwargs)

    return traced


_PLAIN: list[tuple[str, Callable[..., Any]]] = []


def _defaults(function: Any) -> list[tuple[str, Any]]:
    named = (x for x in inspect.signature(function).parameters.values() if x.kind is not x.VAR_KEYWORD)
    return [(x.name, None if x.default is x.empty else x.default) for x in named]


@torch.compiler.assume_constant_result
def _agrees_when_traced(number: int, sample: Any, dtypes: Any, device: torch.device) -> bool:
    return _agrees(*_PLAIN[number], sample, dtypes, device)


@functools.cache
def _agrees(name: str, plain: Callable[..., Any], sample: Any, dtypes: Any, device: torch.device) -> bool:
    """In results and gradients. It runs the kernels that the model will, so a miscompiled one shows too."""
    generator, kinds = torch.Generator().manual_seed(0), dict(dtypes)
    options = {key: x for key, x in sample if not isinstance(x, tuple)}

    def random(shape: Any) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    def observe(function: Callable[..., Any], tensors: dict[str, Tensor]) -> list[Tensor]:
        leaves = {key: x.detach().requires_grad_() for key, x in tensors.items()}
        results = [x for x in tree_leaves(function(**leaves, **options)) if x is not None]
        generator.manual_seed(1)
        return [*results, *torch.autograd.grad(results, [*leaves.values()], [random(x.shape).to(x) for x in results])]

    with torch.inference_mode(False), private_autograd(), without_autocast():
        shapes = {key: x for key, x in sample if isinstance(x, tuple) and key in kinds}
        tensors = {key: _RANGES.get(key, torch.clone)(random(x)).to(kinds[key]) for key, x in shapes.items()}
        got, expected = observe(_KNOWN[name][0], tensors), observe(plain, {k: widened(x) for k, x in tensors.items()})
    # torch may round float32 operands to TF32 on a GPU.
    tolerance = max(2**-8 if device.type == "cuda" else 2**-15, *(2 * TOLERANCE[x.dtype] for x in tensors.values()))
    same = [x.shape for x in got] == [x.shape for x in expected]
    if same and all((a - b).norm() <= tolerance * b.norm() for a, b in zip(got, expected)):
        return True
    message = f"distfuse: {plain.__module__}.{name} gives other results than distfuse's kernels, so it runs as written."
    warnings.warn(message, FallbackWarning, stacklevel=1)
    return False
