"""Asks Dynamo about a value while it traces, without making it guard on that value."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch._dynamo import exc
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


def is_traced_by_distfuse() -> bool:
    """Whether Dynamo is tracing for one of our regions, and not for torch.compile or torch.export."""
    answer = False
    comptime(_answer_for_backend)
    return answer


def _answer_for_backend(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["answer"] = ConstantVariable.create(
        type(frame.output.compiler_fn).__module__.startswith("distfuse.")
    )


def is_traced_inside_a_subgraph() -> bool:
    """Such as that of a checkpoint."""
    answer = False
    comptime(_answer_for_subgraph)
    return answer


def _answer_for_subgraph(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["answer"] = ConstantVariable.create(len(frame.output.tracers) > 1)


def trace_instead(function: Any, replacement: Any) -> None:
    """Where Dynamo meets a call of `function`, it traces `replacement`."""
    function._torchdynamo_inline = replacement


def is_traced_and(test: Callable[[fx.Node], bool], value: Any) -> bool:
    """Whether Dynamo is tracing, and the node of the tensor `value` passes the test."""
    answer = False
    comptime(_apply_test)
    return answer


def _apply_test(context: Any) -> None:
    variables = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().symbolic_locals
    variables["answer"] = ConstantVariable.create(variables["test"].fn(variables["value"].as_proxy().node))


def argument_of(placeholder: fx.Node) -> Any:
    """The real tensor that it stands for, in the call that is being traced."""
    return placeholder.meta["grapharg"].example


def refuse(reason: str) -> None:
    """Ends the capture of the code that Dynamo is tracing."""
    comptime(_break_graph)


def _break_graph(context: Any) -> None:
    raise exc.Unsupported(context.get_local("reason").as_python_constant())
