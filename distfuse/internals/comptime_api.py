"""Asks Dynamo about a value while it traces, without making it guard on that value."""

from typing import Any

from torch._dynamo.comptime import comptime
from torch._dynamo.variables import ConstantVariable


def is_traced_attribute(name: str, value: Any) -> bool:
    """Whether Dynamo is tracing, and `value` was read unchanged from an attribute of this name."""
    answer = False  # `value` must not come first: Dynamo 2.11 looks at the first argument of every call.
    comptime(_answer)
    return answer


def _answer(context: Any) -> None:
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    source, name = variables["value"].source, variables["name"].as_python_constant()
    variables["answer"] = ConstantVariable.create(source is not None and source.name.endswith(f".{name}"))


def trace_instead(function: Any, replacement: Any) -> None:
    """Where Dynamo meets a call of `function`, it traces `replacement`."""
    function._torchdynamo_inline = replacement
