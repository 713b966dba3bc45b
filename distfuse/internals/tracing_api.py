"""AOTAutograd's tracer, as it is in torch 2.11 to 2.16. It imports slowly."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch._aot_autograd.schemas import AOTConfig, OutputType
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from distfuse.internals.masks_api import MaskedWrites
from distfuse.internals.torch_api import is_in_backward
from distfuse.internals.writes_api import CheckedWrites, Untraceable


@functools.cache
def decompositions(extra: tuple[str, ...], lowered: Callable[[str], Any]) -> dict[Any, Callable[..., Any]]:
    """torch's decompositions into its core ops, and those for `extra`, less the ops for which `lowered` is true."""
    packets = [getattr(torch.ops.aten, name) for name in extra if hasattr(torch.ops.aten, name)]
    table = _core_aten_decompositions_post_autograd() | get_decompositions(packets)
    table |= {op: _for_floats(table[op]) for op in table if op._schema.name in ("aten::linspace", "aten::logspace")}
    table[torch.ops.aten.unfold_backward.default] = _checked_inverse(table[torch.ops.aten.unfold_backward.default])
    table[torch.ops.aten._unique.default] = _refuse_unique
    return {op: rule for op, rule in table.items() if not lowered(f"{op._schema.name}.{op._overloadname}")}


def _for_floats(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For integers, this rule rounds differently from torch's kernel."""

    def decompose(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
        return rule(*args, dtype=dtype, **options) if dtype is None or dtype.is_floating_point else NotImplemented

    return decompose


def _checked_inverse(rule: Callable[..., Any]) -> Callable[..., Any]:
    """torch undoes a write to `unfold`'s windows with its derivative, which zeroes the elements that none holds."""

    def decompose(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Any:
        if not is_in_backward() and shape and (size != step or shape[dim] % size):
            raise Untraceable("it writes to windows of `unfold` that do not tile their tensor: write to slices")
        return rule(grad, shape, dim, size, step)

    return decompose


def _refuse_unique(*_args: Any, **_options: Any) -> Any:
    """torch 2.11 finds the size of this op's result by running it on zeros, and so always expects one element."""
    raise Untraceable("it calls `_unique`, whose result has a size that depends on the data")


class _LearnedFills(TorchFunctionMode):
    """Spells `index_fill` with a mask if its value needs a gradient, for which torch's derivative calls `_unique`."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.index_fill, Tensor.index_fill, Tensor.index_fill_) or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        given = dict(zip(("input", "dim", "index", "value"), args)) | kwargs
        x, dim, value = given["input"], given["dim"], given["value"]
        if not getattr(value, "requires_grad", False):
            return function(*args, **kwargs)
        shape = [size if d == dim % x.dim() else 1 for d, size in enumerate(x.shape)]
        chosen = x.new_zeros(shape, dtype=torch.bool).index_fill(dim, given["index"], True)
        new = torch.where(chosen, value.to(x), x)
        return (x if function is Tensor.index_fill_ else torch.empty_like(x)).copy_(new)


@contextlib.contextmanager
def fake_tensors() -> Iterator[FakeTensorMode]:
    """Dynamo's mode during capture, whose shape guards it will keep; otherwise a new one."""
    context = TracingContext.try_get()
    mode = context.fake_mode if context and context.fake_mode else FakeTensorMode(shape_env=ShapeEnv())
    with contextlib.nullcontext() if context else tracing(TracingContext(mode)):
        yield mode


class _NotingOps(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.called: list[Any] = []

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.called += [op] * (op.namespace != "prim")
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def trying_out() -> Iterator[list[Any]]:
    """Runs code on tensors without data, as if nothing were being traced. Gives the ops that it calls."""
    with (
        _disable_current_modes(),
        mock.patch.object(torch.compiler, "_is_compiling_flag", False),
        FakeTensorMode(),
        _NotingOps() as noted,
    ):
        yield noted.called


def at_small_sizes(sizes: Sequence[Any], first: int) -> dict[str, int]:
    """Each symbolic size, by its text, if their symbols are numbered from `first` on. It adds no guard."""
    symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
    return {str(size): int(size.node.expr.subs({x: n for n, x in enumerate(symbols, first)})) for size in sizes}


def as_non_leaf(tensor: Tensor) -> Tensor:
    with torch.enable_grad():
        return torch._C._functions.DelayedError("a traced input has no history", 1)(tensor)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Alias:
    """An output that autograd knows as a view of an argument, or else of an earlier entry of `Joint.outputs`.

    `example` is that view of the argument itself. The graph's is one of its new value, which may have other strides.
    """

    base: int
    of_argument: bool
    requires_grad: bool
    replay: Callable[[Tensor], Tensor] | None
    example: Tensor | None


@dataclass(frozen=True)
class Joint:
    """Forward and backward in one functional graph, whose placeholders are the arguments and then the tangents.

    `outputs` are the new values of the `mutated` arguments, then the function's `returned` outputs, then bases of
    views among those. The `differentiable` ones have tangents. `gradients` has an entry for each argument.
    """

    module: fx.GraphModule
    outputs: Sequence[Any]
    gradients: Sequence[fx.Node | None]
    mutated: dict[int, bool]  # Whether autograd saw the write.
    returned: int
    differentiable: Sequence[int]
    aliases: dict[int, Alias]
    grad_mode_after: bool | None


@dataclass(frozen=True)
class _Histories:
    """What torch's analysis misses, as it takes `detach()` for a view like any other."""

    extended: set[int]  # The arguments whose history the function changes.
    separate: set[int]  # The results with a history that are no view of an argument, to autograd.


def _histories(args: Sequence[Any], before: Sequence[Any], results: Sequence[Any]) -> _Histories:
    def root(x: Tensor) -> int:
        return id(x if x._base is None else x._base)

    roots = {root(arg) for arg in args if isinstance(arg, Tensor)}
    return _Histories(
        {n for n, arg in enumerate(args) if getattr(arg, "grad_fn", None) is not before[n]},
        {n for n, x in enumerate(results) if getattr(x, "grad_fn", None) and root(x) not in roots},
    )


def trace_joint(function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode, table: Any) -> Joint | str:
    """The joint graph, or what keeps there from being one."""
    config = AOTConfig(
        fw_compiler=None,
        bw_compiler=None,
        partition_fn=None,
        decompositions=table,
        num_params_buffers=0,
        aot_id=next(aot_autograd.AOT_COUNTER),
        keep_inference_input_mutations=False,
        dynamic_shapes=True,
    )

    seen: list[_Histories] = []

    def flat(*args: Any) -> list[Any]:
        before = [getattr(arg, "grad_fn", None) for arg in args]
        with fx.traceback.preserve_node_meta(), CheckedWrites(), MaskedWrites(), _LearnedFills():
            results = list(function(*args))
        seen.append(_histories(args, before, results))
        return results

    # Backward runs outside autocast, as torch recommends.
    with contextlib.ExitStack() as stack, torch._functorch.config.patch(backward_pass_autocast="off"):
        # torch 2.11 would drop the check for a singular matrix as dead code, since it has no result.
        kept, check = fx.node._side_effectful_functions, torch.ops.aten._linalg_check_errors.default
        if check not in kept:
            kept.add(check)
            stack.callback(kept.discard, check)
        roles = [PlainAOTInput(position) for position in range(len(fakes))]
        try:
            state = aot_autograd.create_aot_state(stack, flat, list(fakes), roles, config, mode, mode.shape_env)  # type: ignore[arg-type]
            if any(x.mutates_metadata or x.mutation_inductor_storage_resize for x in state.fw_metadata.input_info):
                return "it changes an argument's shape, strides or storage in place"
            module = aot_autograd.aot_stage1_graph_capture(state, flat).graph_module
        except Untraceable as error:
            return str(error).partition("\n")[0]  # FX has appended the node that it was running.
    facts = state.fw_metadata
    checks = module.graph.find_nodes(op="call_function", target=check)  # torch 2.11 gives these no token.
    if facts.num_backward_tokens or any(node.meta.get("partitioner_tag") == "is_backward" for node in checks):
        return "its backward calls an op with side effects"
    results = list(module.graph.output_node().args[0])[len(facts.tokens) :]
    if facts.tokens:
        _unthread_effects(module.graph, len(facts.tokens), results)
        results = list(module.graph.output_node().args[0])
    gradients = results[len(results) - len(fakes) :] if state.needs_autograd else [None] * len(fakes)
    outputs = results[: len(results) - len(fakes)] if state.needs_autograd else results
    written = {position: facts.input_info[position] for position in facts.mutated_inp_runtime_indices}
    mutated = {
        position: position in seen[0].extended
        and not (info.mutations_under_no_grad_or_inference_mode or info.mutations_hidden_from_autograd)
        for position, info in written.items()
    }
    bases = len(mutated) + len(facts.output_info)
    infos = dict(enumerate(facts.output_info, len(mutated)))
    aliases = {n: alias for n, info in infos.items() if (alias := _alias(info, len(mutated), bases, fakes))}
    if any(alias.of_argument and n - len(mutated) in seen[0].separate for n, alias in aliases.items()):
        return (
            "it returns an argument's memory with a history of its own, after a write to `detach()`: clone that first"
        )
    differentiable = [
        *(n for n, info in enumerate(written.values()) if info.requires_grad),
        *(
            n
            for n, info in infos.items()
            if n not in aliases and getattr(info, "requires_grad_for_backward", info.requires_grad)
        ),
        *range(bases, len(outputs)),
    ]
    differentiable = differentiable if state.needs_autograd else []
    return Joint(module, outputs, gradients, mutated, len(infos), differentiable, aliases, facts.grad_enabled_mutation)


def _unthread_effects(graph: fx.Graph, tokens: int, results: list[Any]) -> None:
    """Tracing orders side effects by passing tokens. Call the ops directly, and mark them with `has_effect`."""
    graph.output_node().args = (results,)
    for node in reversed(graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)):
        (_, node.target, *args), (_, *values) = node.args, node.meta["val"]
        node.args, single = tuple(args), len(node.target._schema.returns) <= 1
        node.meta.update(val=values[0] if single and values else tuple(values) or None, has_effect=True)
        for user in list(node.users):
            if user.args[1] > 0 and not single:
                user.update_arg(1, user.args[1] - 1)
            else:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    for token in graph.find_nodes(op="placeholder")[:tokens]:
        graph.erase_node(token)


def _alias(info: Any, first_output: int, first_base: int, fakes: Sequence[Any]) -> Alias | None:
    start = {
        OutputType.alias_of_input: 0,
        OutputType.is_input: 0,
        OutputType.alias_of_intermediate: first_base,
        OutputType.alias_of_intermediate_save_as_output: first_base,
        OutputType.alias_of_intermediate_base_is_user_output: first_output,
    }.get(info.output_type)
    if start is None:
        return None
    views = (
        [] if info.output_type is OutputType.is_input else info.view_meta_sequence and info.view_meta_sequence.sequence
    )
    replayable = views is not None and not any(view.has_symbolic_inputs for view in views)
    replay = (
        (lambda base: torch._C._functionalization.apply_view_meta_sequence(base, views) if views else base)
        if replayable
        else None
    )
    of_argument = info.output_type in (OutputType.alias_of_input, OutputType.is_input)
    example = None
    if of_argument and views and not replayable:
        with fakes[info.base_idx].fake_mode, torch.no_grad(), enable_python_dispatcher():
            example = torch._C._functionalization.apply_view_meta_sequence(fakes[info.base_idx], views)
    return Alias(start + info.base_idx, of_argument, info.requires_grad, replay, example)
