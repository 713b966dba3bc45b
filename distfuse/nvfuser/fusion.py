"""`FusionDefinition`: defines a fusion, and runs it through the compiled variants that equal definitions share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from distfuse.capture.log import Compilation, CompileLog
from distfuse.compile.errors import CompileError
from distfuse.nvfuser import inspecting
from distfuse.nvfuser.arguments import checked, flattened, indexed
from distfuse.nvfuser.definition import Builder, Definition, Output
from distfuse.nvfuser.descriptors import compute_tensor_descriptor, memory_order
from distfuse.nvfuser.dtypes import PYTHON_DTYPES, DataType, as_dtype, python_type
from distfuse.nvfuser.handles import Scalar, Tensor, Vector, as_ints, as_number, as_tensor, handle, own, wrong_kind
from distfuse.nvfuser.meshes import Sharding, refuse_scheduling
from distfuse.nvfuser.namespace import Ops, Sched
from distfuse.nvfuser.scripts import function_text, script
from distfuse.nvfuser.sizes import Misfit
from distfuse.nvfuser.table import need
from distfuse.nvfuser.variants import Compiled, Variant, compiled_for, current

Device = torch.device | str | int | None
_TENSOR_SIGNATURES = "(shape, contiguity, dtype, is_cpu, stride_order) or (sizes, strides, dtype, static_sizes, is_cpu)"


@dataclass(frozen=True)
class Fusion:
    """`fd.fusion`: the definition's values, for annotating them."""

    builder: Builder

    def inputs(self) -> list[Any]:
        return [handle(self.builder, ref) for ref in self.builder.inputs]

    def outputs(self) -> list[Tensor]:
        return [handle(self.builder, output.value) for output in self.builder.outputs]

    def vals(self) -> list[Any]:
        return [handle(self.builder, ref) for _, _, refs in self.builder.steps for ref in refs]


@functools.cache
def _device(device: torch.device | str | int) -> torch.device:
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return found if found == torch.device("cuda") else indexed(found)


def _argument(where: str, convert: Callable[..., Any], *args: Any) -> Any:
    try:
        return convert(*args)
    except TypeError as error:
        raise wrong_kind(where, error, args[-1]) from None


class FusionDefinition:
    """Define a fusion inside `with FusionDefinition() as fd:`, or in a subclass's `definition()`."""

    _builder: Builder
    _defined: bool
    _last: list[Any]
    _variant: Variant | None = None
    _profile: inspecting.Profile | None = None
    _debug_output: str | None = None
    ops: Any
    sched: Sched

    def __new__(cls, *_args: Any, **_keywords: Any) -> Self:
        """Not left to `__init__`, which a subclass may forget to call."""
        self = super().__new__(cls)
        self._reset()
        return self

    def __init__(self, id: int | None = None, max_length: int | None = None, **_cache_options: Any) -> None:
        """A definition may have any length, and the cache needs no options."""
        if id is not None:
            raise NotImplementedError("distfuse finds a compiled fusion by its content, not by an id: define it again")

    def _reset(self) -> None:
        self._builder, self._defined, self._last, self._variant = Builder(), False, [None], None
        self.ops, self.sched = Ops(self._builder), Sched(self._builder)

    def __getstate__(self) -> dict[str, Any]:
        """A copy finds the compiled code again by content."""
        return vars(self) | {"_variant": None, "_last": [None]}

    def __enter__(self) -> Self:
        if self._defined:
            self._reset()
        self._builder.open = self._defined = True
        return self

    def __exit__(self, kind: type | None, *_error: object) -> None:
        self._builder.open = False
        if kind is None:
            self.multidevice_schedule()

    def definition(self) -> None:
        raise NotImplementedError("nothing is defined: use `with FusionDefinition() as fd:`, or override definition()")

    def multidevice_schedule(self) -> None:
        """Override this to annotate tensors, through `self.sched`. It runs once, after the definition."""

    def define_tensor(self, *args: Any, **keywords: Any) -> Tensor:
        """Takes (shape, contiguity, dtype, is_cpu, stride_order), or (sizes, strides, dtype, static_sizes, is_cpu)."""
        second = args[1] if len(args) > 1 else None
        strided = isinstance(second, list | tuple) and any(type(x) is int for x in second)
        define: Any = (
            self._define_strided if strided or "sizes" in keywords or "strides" in keywords else self._define_shaped
        )
        try:
            return define(*args, **keywords)
        except TypeError:
            try:  # Only now: binding takes longer than defining.
                inspect.signature(define).bind(*args, **keywords)
            except TypeError as error:
                raise TypeError(f"define_tensor: {error}. It takes {_TENSOR_SIGNATURES}") from None
            raise

    def _define_shaped(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType | torch.dtype = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = None,
    ) -> Tensor:
        builder = self._builder
        shape = _argument("define_tensor: shape", as_ints, builder, shape)
        element = _argument("define_tensor: dtype", as_dtype, dtype)
        need(element, "define_tensor: dtype must not be DataType.Null")
        if shape and min(shape) < -1:
            raise Misfit(f"define_tensor: shape must hold sizes, or -1 for any, not {list(shape)}")
        rank = len(shape)
        order: Sequence[int] = range(rank)
        if stride_order:
            order = memory_order(_argument("define_tensor: stride_order", as_ints, builder, stride_order), rank)
        if isinstance(contiguity, bool):
            contiguity = [None if shape[dim] == 1 else contiguity for dim in order]
        elif not isinstance(contiguity, list | tuple):
            raise TypeError(f"define_tensor: contiguity must be a bool or a list of them, not {contiguity!r}")
        need(len(contiguity) == rank, f"define_tensor: contiguity must have {rank} entries, not {len(contiguity)}")
        flags = tuple([None if flag is None else bool(flag) for flag in contiguity])
        places = None if list(order) == sorted(order) else tuple(rank - 1 - order.index(d) for d in range(rank))
        (ref,) = builder.add("define_tensor", (shape, flags, element, bool(is_cpu), places), (rank, element))
        builder.inputs.append(ref)
        return Tensor(builder, ref)

    def _define_strided(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType | torch.dtype = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> Tensor:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
        return self._define_shaped(shape, contiguity, dtype, is_cpu, stride_order)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """An input like this tensor. A CPU tensor of rank 0 is passed to kernels by value."""
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"from_pytorch: tensor must be a torch.Tensor, not {type(tensor)}")
        by_value = tensor.is_cpu and not tensor.dim()
        return self._define_strided(tensor.shape, tensor.stride(), tensor.dtype, static_sizes, by_value)

    def define_scalar(self, value: Any = None, dtype: DataType | None = None) -> Scalar:
        """A constant, or without a value an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        element = _argument("define_scalar: dtype", as_dtype, dtype)
        if value is not None:
            value = _argument("define_scalar: value", as_number, value)
            if element is None:
                element = PYTHON_DTYPES[type(value)]
            else:
                try:
                    value = python_type(element)(value)
                except (TypeError, ValueError, OverflowError):
                    raise Misfit(f"define_scalar: {value} is no {dtype!r}") from None
        element = element or torch.float64
        (ref,) = self._builder.add("define_scalar", (value, element), (None, element))
        if value is None:
            self._builder.inputs.append(ref)
        return Scalar(self._builder, ref)

    define_constant = define_scalar

    def define_vector(self, values: Any = None, dtype: DataType = DataType.Int, *, size: int | None = None) -> Vector:
        """From integers and scalars; or from a size, for that many inputs."""
        count = size if values is None else values
        if isinstance(count, int):
            return Vector(self.define_scalar(None, dtype) for _ in range(count))
        if not isinstance(values, list | tuple):
            raise TypeError(f"define_vector takes a size or a list of integers and scalars, not {values!r}")
        scalars = [x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in values]
        return Vector(handle(self._builder, own(self._builder, scalar)) for scalar in scalars)

    def add_output(self, output: Tensor, alias_input: Any = None, stride_order: Sequence[int] | None = None) -> None:
        """With `alias_input`, the value is written to that input and not returned."""
        builder = self._builder
        builder.require_open("add_output")
        if isinstance(alias_input, list | tuple):
            alias_input, stride_order = None, alias_input
        value, target = _argument("add_output: output", as_tensor, builder, output), None
        if alias_input is not None:
            target = _argument("add_output: alias_input", as_tensor, builder, alias_input)
            need(target in builder.inputs, f"add_output: alias_input must be an input of the fusion, not {target}")
            need(
                target.rank == value.rank, f"add_output: alias_input must have the rank {value.rank}, not {target.rank}"
            )
            need(all(x.alias_input is not target for x in builder.outputs), f"add_output: {target} is written twice")
        order = _argument("add_output: stride_order", as_ints, builder, stride_order) if stride_order else None
        if order:
            memory_order(order, value.rank)
        builder.outputs.append(Output(value, target, order))

    @property
    def fusion(self) -> Fusion:
        self._define()
        return Fusion(self._builder)

    @property
    def fec(self) -> Self:
        """Where nvFuser keeps `get_output_shardings`."""
        return self

    def _define(self) -> Builder:
        if not self._defined:
            try:
                with self:
                    self.definition()
            except BaseException:
                self._reset()
                raise
        return self._builder

    def _frozen(self) -> Definition:
        return self._define().frozen()

    def _compiled(self) -> Compiled:
        builder = self._define()
        if builder.compiled is None:
            if callable(getattr(self, "schedule", None)):
                refuse_scheduling("schedule()")
            if not builder.outputs:
                raise NotImplementedError("the fusion has no output: call add_output")
            builder.compiled = compiled_for(builder.frozen())
        return builder.compiled

    def _prepare(self, inputs: Any, device: Device) -> tuple[Variant, list[Any]]:
        compiled = self._compiled()
        plain, place = checked(compiled.definition, flattened(inputs), None if device is None else _device(device))
        try:
            with current(place):
                return compiled.variant_for(plain, place), plain
        except CompileError as error:
            raise CompileError(f"{error}\n\nThis script reproduces it:\n\n{self.repro_script_for(plain)}") from error

    def _variant_for(self, inputs: Any) -> Variant:
        return self._prepare(inputs, None)[0]

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        profile: bool = False,
        print_repro: bool = False,
        capture_debug_output: bool = False,
        save_repro_inputs: bool = False,
        override_user_schedule: bool = False,
        auto_schedule: bool = True,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """The last five options are nvFuser's own, and change nothing here."""
        if not (profile or print_repro or capture_debug_output) and type(inputs) in (list, tuple):
            place = None if device is None else _device(device)
            for variant in (self._builder.compiled or self._compiled()).variants:
                outputs = variant.call(inputs, place, variant.plan, self._last)
                if outputs is not None:
                    self._variant = variant
                    return outputs
        if print_repro:
            print(self.repro_script_for(inputs))
        variant, plain = self._prepare(inputs, device)
        self._variant = variant
        if capture_debug_output:
            self._debug_output = inspecting.debug_output(variant)
        with current(variant.forward.device):
            if profile:
                outputs, self._profile = inspecting.profiled(variant, plain, self._last)
                return outputs
            return variant.call(plain, variant.forward.device, variant.plan, self._last)

    def validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[torch.Tensor] | None = None, **options: Any
    ) -> list[torch.Tensor]:
        """Executes, and raises AssertionError if the outputs differ from those given, or else from an unfused run's."""
        variant, plain = self._prepare(inputs, options.get("device"))
        if reference_outputs is not None:
            if not isinstance(reference_outputs, list | tuple) or not all(map(torch.is_tensor, reference_outputs)):
                raise TypeError("validate: reference_outputs must be a list with a tensor for each output")
            inspecting.compare(variant, outputs := self.execute(plain, **options), reference_outputs)
            return outputs
        with current(variant.forward.device):
            expected, updated = inspecting.unfused(variant, plain)
        outputs = self.execute(plain, **options)
        inspecting.compare(variant, [*outputs, *(plain[n] for n in variant.lowered.updates)], [*expected, *updated])
        return outputs

    def manual_execute(self, *_args: Any, **_keywords: Any) -> None:
        refuse_scheduling("manual_execute")

    def _last_variant(self) -> Variant:
        if self._variant is None:
            raise RuntimeError("the fusion has not run yet: call execute first")
        return self._variant

    def profile(self) -> inspecting.Profile:
        if self._profile is None:
            raise Misfit("there is no profile: call execute(inputs, profile=True) first")
        return self._profile

    def debug_output(self) -> str | None:
        """Every stage and kernel of the last `execute(inputs, capture_debug_output=True)`."""
        return self._debug_output

    def last_cuda_code(self, *_options: Any, **_keywords: Any) -> str:
        """The Triton source of the kernels that the last call ran."""
        return inspecting.kernel_source(self._last_variant())

    def cuda_code_for(self, inputs: Sequence[Any], *_options: Any, **_keywords: Any) -> str:
        return inspecting.kernel_source(self._variant_for(inputs))

    def fusion_ir(self) -> str:
        """The IR needs the inputs' sizes, so this is the definition that it is lowered from."""
        return function_text(self._frozen())

    def last_scheduled_fusion_ir(self, *_options: Any, **_keywords: Any) -> str:
        return self._last_variant().program.stages["forward"]

    def scheduled_fusion_ir_for(self, inputs: Sequence[Any], *_options: Any, **_keywords: Any) -> str:
        return self._variant_for(inputs).program.stages["forward"]

    def get_output_shardings(self) -> list[Sharding]:
        return list(self._last_variant().lowered.shardings)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        return script(self._frozen(), None if inputs is None else flattened(inputs))

    def last_repro_script(self) -> str:
        """With inputs of the last call's shapes, strides and scalars. Their tensors are not kept."""
        variant, definition = self._last_variant(), self._frozen()
        if self._last[0] is None:
            raise RuntimeError("the fusion has not run yet: call execute first")
        inputs = [
            x if ref.rank is None else torch.empty_strided(*x, dtype=ref.dtype, device="meta")
            for ref, x in zip(definition.inputs, self._last[0])
        ]
        return script(definition, inputs, variant.devices)

    @property
    def _distfuse_log(self) -> CompileLog:
        """What `distfuse.explain` reports: the variants of this definition, whichever object compiled them."""
        variants = self._compiled().variants[::-1]
        why = ["", *["its inputs fit no earlier variant"] * len(variants)]
        made = [Compilation("fusion", w, (v,), v.program.notes, v.cached) for w, v in zip(why, variants)]  # type: ignore[arg-type]
        return CompileLog(compilations=made)

    def __repr__(self) -> str:
        subclassed = type(self).definition is not FusionDefinition.definition
        return function_text(self._frozen() if subclassed else self._builder.frozen())
