"""`distfuse.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from distfuse.capture.log import LOG, CompileLog

T = TypeVar("T", bound=Callable[..., Any])
Budget = int | str | None


@overload
def jit(
    target: T, *, strict: bool = False, padding: str = "auto", memory: Budget = None, precision: str | None = None
) -> T: ...
@overload
def jit(
    *, strict: bool = False, padding: str = "auto", memory: Budget = None, precision: str | None = None
) -> Callable[[T], T]: ...
def jit(
    target: Any = None,
    *,
    strict: bool = False,
    padding: str = "auto",
    memory: Budget = None,
    precision: str | None = None,
) -> Any:
    """Compile a function, or a module in place, at its next calls. Also a decorator, with or without arguments.

    A region that cannot be compiled runs eagerly, with one warning; with `strict`, it raises `CompileError`.
    A model's `padding` is skipped where nothing reads it ("auto"), gives zeros ("skip"), or is computed ("compute").
    With `memory`, such as "24GiB" or "auto", its blocks recompute or offload what would not fit.
    With `precision="fp8"`, the large linears of its blocks round their operands to 8 bits, which changes results.
    """
    log = CompileLog(strict, padding, memory, precision)
    if target is None:
        return functools.partial(jit, strict=strict, padding=padding, memory=memory, precision=precision)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"distfuse.jit takes a function or an instance of torch.nn.Module, not {target!r}")
    # These import Dynamo, which takes a second or two.
    from distfuse.capture.backend import Backend
    from distfuse.capture.region import Region
    from distfuse.hf.regions import compile_module

    if isinstance(target, torch.nn.Module):
        compile_module(target, log)
        return target
    if padding == "skip" or memory is not None:
        raise ValueError(f"{'memory=' if memory else 'padding=skip'} needs a model: pass that to jit, not a function")
    name = getattr(target, "__qualname__", type(target).__name__)
    region = Region(target, name, log, Backend(log, name, replays=True, fp8=precision == "fp8"))

    @functools.wraps(target)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return (target if torch.compiler.is_compiling() else region)(*args, **kwargs)

    setattr(compiled, LOG, log)
    return compiled
