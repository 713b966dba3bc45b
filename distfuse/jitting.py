"""`distfuse.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from distfuse.capture.log import LOG, CompileLog

T = TypeVar("T", bound=Callable[..., Any])


@overload
def jit(target: T, *, strict: bool = False) -> T: ...
@overload
def jit(*, strict: bool = False) -> Callable[[T], T]: ...
def jit(target: Any = None, *, strict: bool = False) -> Any:
    """Compile a function, or a module in place, at its next calls. Also a decorator, with or without arguments.

    A region that cannot be compiled runs eagerly, with one warning; with `strict`, it raises `CompileError`.
    """
    if target is None:
        return functools.partial(jit, strict=strict)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"distfuse.jit takes a function or an instance of torch.nn.Module, not {target!r}")
    # These import Dynamo, which takes a second or two.
    from distfuse.capture.region import Region
    from distfuse.hf.regions import compile_module

    log = CompileLog(strict)
    if isinstance(target, torch.nn.Module):
        compile_module(target, log)
        return target
    region = Region(target, getattr(target, "__qualname__", type(target).__name__), log)

    @functools.wraps(target)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return (target if torch.compiler.is_compiling() else region)(*args, **kwargs)

    setattr(compiled, LOG, log)
    return compiled
