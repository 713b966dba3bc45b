"""The script for a failure that comes before there is any IR: the captured graph as torch code, on zeros."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

_HEAD = """from math import inf, nan

import torch
from torch import device

import distfuse


def tensor(shape, strides, dtype, device, requires_grad):
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides))
    zeros = torch.zeros(span, dtype=dtype, device=device, requires_grad=requires_grad)
    return zeros.clone().as_strided(shape, strides)

"""


def script_of_capture(module: fx.GraphModule, arguments: Sequence[Any]) -> str:
    given = "".join(f"    {_stand_in(argument)},\n" for argument in arguments)
    return f"{_HEAD}\n{_as_class('Captured', module)}\n\ndistfuse.jit(Captured(), strict=True)(\n{given})\n"


def _as_class(name: str, module: fx.GraphModule) -> str:
    """Subgraphs, such as a checkpoint's body, are classes inside their graph's."""
    parts = [re.sub(r";  [\w =]+ = None$", "", module.code.strip(), flags=re.MULTILINE)]
    for attribute, child in module.named_children():
        if isinstance(child, fx.GraphModule):
            parts += [_as_class("Subgraph", child), f"{attribute} = Subgraph().forward"]
    return f"class {name}(torch.nn.Module):\n" + textwrap.indent("\n\n".join(parts), "    ") + "\n"


def _stand_in(argument: Any) -> str:
    if isinstance(argument, Tensor) and argument.layout == torch.strided:
        facts = tuple(argument.shape), argument.stride(), argument.dtype, str(argument.device), argument.requires_grad
        return f"tensor{facts!r}"
    number = argument.node.hint if isinstance(argument, torch.SymInt | torch.SymFloat) else argument
    return repr(number if isinstance(number, int | float) else None)
