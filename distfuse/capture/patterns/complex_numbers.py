"""Complex arithmetic that ends in `view_as_real`, as a rotary embedding's does, becomes real arithmetic."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import example, is_pure_between, name_of, replace

Parts = tuple[Any, Any]

_ARITHMETIC = ("mul", "add", "sub")
# These do to each part what they do to the whole.
_MOVES = ("unsqueeze", "squeeze", "view", "reshape", "flatten", "expand", "transpose", "permute", "getitem")
_COPIES = ("to", "type_as", "contiguous", "clone")


def make_real(node: fx.Node, notes: list[str]) -> None:
    if name_of(node) != "view_as_real" or len(node.args) != 1:
        return
    result: Any = node.args[0]
    if name_of(result) not in _ARITHMETIC:
        return
    if not _is_known(result) or len(result.users) > 1:
        notes.append("complex arithmetic is left to torch, as it is used elsewhere, or not a plain sum or product")
        return
    steps = _steps(result)
    if not is_pure_between(steps[0], node):
        notes.append("complex arithmetic is left to torch, as something is written in place in the middle of it")
        return
    sources = list({source: None for step in steps for source in step.all_input_nodes if source not in steps})
    # The steps move to a graph of their own, since they are about to be erased from this one.
    graph = fx.Graph()
    copies = {source: graph.placeholder(source.name) for source in sources}
    for step in steps:
        copies[step] = graph.node_copy(step, copies.__getitem__)

    def in_real_numbers(*operands: Any) -> Tensor:
        known = {copies[source]: _split(x) for source, x in zip(sources, operands)}
        for step in list(graph.nodes)[len(sources) :]:
            known[step] = _compute(step, *fx.node.map_arg((step.args, step.kwargs), known.__getitem__))
        return torch.stack(torch.broadcast_tensors(*known[copies[result]]), -1)

    replace(node, in_real_numbers, sources, steps[::-1])


def _is_complex(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(example(node), Tensor) and example(node).is_complex()


def _is_known(node: fx.Node) -> bool:
    name = name_of(node)
    if not node.args:
        return False
    if name in _COPIES:
        before, after = example(node.args[0]), example(node)
        return (before.dtype, before.device) == (after.dtype, after.device)
    if name in _MOVES:
        return _is_complex(node.args[0]) and not any(
            isinstance(x, torch.dtype) for x in (*node.args, *node.kwargs.values())
        )
    if name in _ARITHMETIC:
        alike = all(example(x).dtype == example(node).dtype for x in node.args if _is_complex(x))
        return alike and len(node.args) == 2 and not node.kwargs and not any(isinstance(x, complex) for x in node.args)
    return name in ("view_as_complex", "polar", "complex", "conj") and not node.kwargs


def _steps(result: fx.Node) -> list[fx.Node]:
    """The complex values behind `result` that can be computed in parts, in program order."""
    found, pending = set(), [result]
    while pending:
        if (node := pending.pop()) not in found and _is_complex(node) and _is_known(node):
            found.add(node)
            pending += node.all_input_nodes
    return [node for node in result.graph.nodes if node in found]


def _split(x: Any) -> Any:
    if not (isinstance(x, Tensor) and x.is_complex()):
        return x
    return torch.view_as_real(x.resolve_conj()).unbind(-1)


def _compute(step: fx.Node, args: Any, kwargs: Any) -> Parts:
    name = name_of(step)
    if name in _COPIES:
        return args[0]
    if name in _MOVES:
        move: Any = getattr(Tensor, name.replace("view", "reshape")) if step.op == "call_method" else step.target
        return move(args[0][0], *args[1:], **kwargs), move(args[0][1], *args[1:], **kwargs)
    if name == "view_as_complex":
        return args[0].unbind(-1)
    if name == "complex":
        return torch.broadcast_tensors(*args)
    if name == "polar":
        return args[0] * args[1].cos(), args[0] * args[1].sin()
    if name == "conj":
        return args[0][0], -args[0][1]
    (a, b), (c, d) = (x if isinstance(x, tuple) else (x, None) for x in args)
    if name == "mul":
        return (a * c, a * d) if b is None else (a * c, b * c) if d is None else (a * c - b * d, a * d + b * c)
    combine = getattr(operator, name)
    real = combine(a, c)
    return real, combine(0 if b is None else b, 0 if d is None else d).to(real.dtype).expand_as(real)
