"""What the examples and targets in Dynamo's graphs say of themselves."""

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether a transform of `torch.func` has wrapped it."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def schemas_of(target: Any) -> list[torch.FunctionSchema]:
    """Those that a call of something from `torch.ops` may stand for. Any other target has none."""
    if isinstance(target, OpOverloadPacket):
        return list(target._schemas.values())
    return [target._schema] if isinstance(target, OpOverload) else []
