"""A function with a loop whose count depends on a size stays one call, as unrolling it gives a graph for each size.

It runs through torch. Backward runs it again, under autograd.
"""

from __future__ import annotations

import ast
import dis
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from distfuse.compile.library.table import private_autograd
from distfuse.internals import tracing_api
from distfuse.internals.torch_api import autocast_dtype, tree_leaves, tree_map, version_of

_PLAIN = (Tensor, type(None), bool, int, float, str, torch.dtype)
_TRIAL_SIZES = 37, 271  # Far enough apart for a loop over chunks to show.
_MOST_UNROLLED_OPS = 64  # For a loop whose count does not vary.
_FOR = dis.opmap["FOR_ITER"]
_LIBRARY = torch.library.Library("distfuse_loop", "DEF")


def loops_over_a_size(function: Any) -> bool:
    """Whether it has a `for` statement over a `range` of something that it computes from a tensor's shape."""
    return "range" in function.__code__.co_names and bool(loops_in(definition_of(function)))


def loops_in(tree: ast.AST) -> list[ast.For]:
    """Those statements."""
    return [x for x in _loops_over({"shape", "size"}, tree) if "range" in _words(x.iter)]


def loops_over_an_argument(method: Any) -> bool:
    """Whether it has a `for` statement over something that it computes from its arguments, such as each image."""
    code = getattr(method, "__code__", None)
    if code is None or _FOR not in code.co_code[::2]:
        return False
    return bool(_loops_over(set(code.co_varnames[1 : code.co_argcount]), definition_of(method)))


def _loops_over(sources: set[str], tree: ast.AST) -> list[ast.For]:
    """The `for` statements whose heads depend on one of these."""
    for assignment in sorted((x for x in ast.walk(tree) if isinstance(x, ast.Assign)), key=lambda x: x.lineno):
        if _words(assignment.value) & sources:
            sources = sources.union(*map(_words, assignment.targets)) - {"self"}
    return [x for x in ast.walk(tree) if isinstance(x, ast.For) and _words(x.iter) & sources]


def _words(node: ast.AST) -> set[Any]:
    return {getattr(x, "id", None) or getattr(x, "attr", None) for x in ast.walk(node)} - {None}


@functools.cache
def definition_of(function: Any) -> Any:
    """With its file's line numbers, or `pass` if it has no source. Copy it before changing it."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):
        return ast.Pass()
    return ast.increment_lineno(tree, function.__code__.co_firstlineno - 1)


@dataclass(frozen=True)
class _Slot:
    """A size that varies travels as the length of an empty tensor."""

    number: int
    is_size: bool

    def among(self, tensors: Sequence[Tensor]) -> Any:
        return tensors[self.number].shape[0] if self.is_size else tensors[self.number]


@dataclass(frozen=True)
class _Call:
    """A function with all its arguments but for the tensors. `autocast` is the dtype that it was called under."""

    function: Callable[..., Any]
    template: Any
    autocast: torch.dtype | None

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        args, kwargs = tree_map(lambda x: x.among(tensors) if type(x) is _Slot else x, self.template)
        with torch.autocast(tensors[0].device.type, self.autocast, enabled=self.autocast is not None):
            return self.function(*args, **kwargs)


# Each function, beside the same in torch's ops alone, which works on tensors without data.
_FUNCTIONS: list[tuple[Callable[..., Any], Callable[..., Any]]] = []
# By a digest that is the same in every process, as plans are cached: the call, its plain twin and its results' dtypes.
_CALLS: dict[str, tuple[_Call, _Call, list[torch.dtype]]] = {}


def as_one_call(function: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """What Dynamo is to trace in place of `function`. `plain` computes the same, and may be `function` itself."""
    return _stand_in(function, function, plain, lambda *args: args)


def method_as_one_call(method: Any, tree: ast.AST | None = None) -> Callable[..., Any] | None:
    """The attributes that it reads become arguments. None if it does anything else with its object."""
    nodes, own = [*ast.walk(tree or definition_of(method))], method.__code__.co_varnames[0]
    uses = [x for x in nodes if isinstance(x, ast.Name) and x.id in (own, "super")]
    reads = [x.attr for x in nodes if isinstance(x, ast.Attribute) and x.value in uses and type(x.ctx) is ast.Load]
    if len(reads) != len(uses):
        return None
    names = tuple(dict.fromkeys(reads))

    @functools.wraps(method)
    def function(attributes: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(SimpleNamespace(**dict(zip(names, attributes))), *args, **kwargs)

    return _stand_in(method, function, function, lambda x, *args: (tuple([getattr(x, n, ...) for n in names]), *args))


def _stand_in(original: Any, function: Any, plain: Any, arguments: Callable[..., Any]) -> Callable[..., Any]:
    """It calls `function` as one op, on what `arguments` makes of its positional ones. Failing that, `original`."""
    number = len(_FUNCTIONS)
    _FUNCTIONS.append((function, plain))

    def traced(*args: Any, **kwargs: Any) -> Any:
        given = arguments(*args)
        result = _call_whole(number, given, kwargs) if _are_plain(*given, *kwargs.values()) else None
        return original(*args, **kwargs) if result is None else result

    return traced


def _are_plain(*arguments: Any) -> bool:
    """A list is not: what the function did to it would be lost."""
    return all([isinstance(part, _PLAIN) for x in arguments for part in (x if isinstance(x, tuple) else (x,))])


@torch.compiler.allow_in_graph
def _call_whole(number: int, args: Any, kwargs: Any) -> Any:
    """None if the function cannot be one op, or may as well be unrolled."""
    (function, plain), tensors = _FUNCTIONS[number], list[Tensor]()

    def slot(x: Any) -> Any:
        if isinstance(x, Tensor) or (isinstance(x, torch.SymInt) and statically_known_true(x >= 0)):
            tensors.append(x if isinstance(x, Tensor) else others[0].new_empty(x, 0))
            return _Slot(len(tensors) - 1, not isinstance(x, Tensor))
        return int(x) if isinstance(x, torch.SymInt) else float(x) if isinstance(x, torch.SymFloat) else x

    given = tuple(args), dict(kwargs)
    if not (others := [x for x in tree_leaves(given) if isinstance(x, Tensor)]):
        return None
    template = tree_map(slot, given)
    autocast = autocast_dtype(tensors[0])
    facts = plain.__module__, plain.__qualname__, template, autocast, [x.dtype for x in tensors]
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    if (examples := _examples(_Call(plain, template, autocast), tensors)) is None:
        return None
    dtypes = [x.dtype for x in tree_leaves(examples) if x is not None]
    _CALLS[key] = _Call(function, template, autocast), _Call(plain, template, autocast), dtypes
    results = iter(_Whole.apply(_ops(plain.__name__), key, *tensors))
    return tree_map(lambda x: None if x is None else next(results), examples)


def _examples(call: _Call, tensors: Sequence[Tensor]) -> Any:
    """Empty results. Where sizes vary, two trials at other sizes tell which of them each of the results' is."""
    symbolic = [size for x in tensors for size in x.shape if not isinstance(size, int)]
    trials = [tracing_api.at_small_sizes(symbolic, first) for first in (_TRIAL_SIZES if symbolic else (0,))]
    kinds = ([([sizes.get(str(n), n) for n in x.shape], x.dtype, x.device) for x in tensors] for sizes in trials)
    found, counts = zip(*(_trial(call, each) for each in kinds))
    if any(result is None for result in found) or (len(set(counts)) == 1 and counts[0] <= _MOST_UNROLLED_OPS):
        return None
    known = {tuple(sizes[str(size)] for sizes in trials): size for size in symbolic}
    leaves = [[x for x in tree_leaves(result) if x is not None] for result in found]
    shapes = [
        [each[0] if len(set(each)) == 1 else known.get(each) for each in zip(*(x.shape for x in alike))]
        for alike in zip(*leaves)
    ]
    if any(size is None for shape in shapes for size in shape):
        return None
    remaining: Any = iter(shapes)
    return tree_map(lambda x: None if x is None else tensors[0].new_empty(next(remaining), dtype=x.dtype), found[0])


_TRIALS: dict[str, Any] = {}


def _trial(call: _Call, kinds: list[tuple[list[int], torch.dtype, torch.device]]) -> Any:
    """The results and the number of ops. No results if it reads data, writes to an argument or is random."""
    if (key := repr((call, kinds))) not in _TRIALS:
        with tracing_api.trying_out() as called, torch.no_grad():
            tensors = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in kinds]
            try:
                result = call(tensors)
            except RuntimeError:
                result = None
        pure = all(torch.Tag.nondeterministic_seeded not in op.tags for op in called) and not any(
            map(version_of, tensors)
        )
        floats = all(x is None or (isinstance(x, Tensor) and x.is_floating_point()) for x in tree_leaves(result))
        _TRIALS[key] = result if pure and floats else None, len(called)
    return _TRIALS[key]


def _run(tensors: Sequence[Tensor], key: str) -> list[Tensor]:
    call, _, dtypes = _CALLS[key]
    results = (x for x in tree_leaves(call(tensors)) if x is not None)
    return [x.to(dtype, memory_format=torch.contiguous_format, copy=True) for x, dtype in zip(results, dtypes)]


def _run_backward(grads: Sequence[Tensor], tensors: Sequence[Tensor], wanted: Sequence[int], key: str) -> list[Tensor]:
    with private_autograd():
        leaves = [x.detach().requires_grad_(n in wanted) for n, x in enumerate(tensors)]
        total: Any = sum((result * grad).sum() for result, grad in zip(_run(leaves, key), grads))
        chosen = [leaves[n] for n in wanted]
        if not total.requires_grad:
            return [x.new_zeros(x.shape) for x in chosen]
        return [x.contiguous() for x in torch.autograd.grad(total, chosen, materialize_grads=True)]


@functools.cache
def _ops(name: str) -> tuple[Any, Any]:
    """Forward and backward, under the function's name, which `explain` shows."""

    def fake(tensors: Sequence[Tensor], key: str) -> list[Tensor]:
        return [x for x in tree_leaves(_examples(_CALLS[key][1], tensors)) if x is not None]

    def fake_backward(_grads: Any, tensors: Sequence[Tensor], wanted: Sequence[int], _key: str) -> list[Tensor]:
        return [tensors[n].new_empty(tensors[n].shape) for n in wanted]

    for own, schema, run, without_data in (
        (name, "Tensor[] tensors", _run, fake),
        (f"{name}_backward", "Tensor[] grads, Tensor[] tensors, int[] wanted", _run_backward, fake_backward),
    ):
        _LIBRARY.define(f"{own}({schema}, str key) -> Tensor[]")
        _LIBRARY.impl(own, run, "CompositeExplicitAutograd")
        _LIBRARY.impl(own, torch.library.fallthrough_kernel, "Autograd")  # torch's default turns autograd off inside.
        torch.library.register_fake(f"distfuse_loop::{own}", without_data, lib=_LIBRARY)
    return getattr(torch.ops.distfuse_loop, name), getattr(torch.ops.distfuse_loop, f"{name}_backward")


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: tuple[Any, Any], key: str, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.op, ctx.key = ops[1], key
        return tuple(ops[0](tensors, key))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        found = iter(ctx.op(grads, ctx.saved_tensors, [n for n, need in enumerate(needed) if need], ctx.key))
        return None, None, *(next(found) if need else None for need in needed)
