"""Logits that are computed only if someone reads them.

A model's head and its loss are called apart, with the model's own code between them. The head returns `LazyLogits`,
which note the casts, scalings and reshapes applied to them; a cross-entropy on them then runs with the head, in chunks.
Any other use computes them, and from then on they are an ordinary tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.compile.runtime.memory import send_to_host
from distfuse.internals.distributed_api import is_fsdp_hook
from distfuse.internals.torch_api import (
    autograd_tracks,
    outside_inference_mode,
    schema_of,
    tree_leaves,
    tree_map,
    version_of,
    without_autocast,
    without_subclass_functions,
    wrapper_tensor,
)
from distfuse.mesh.replicas import GradientAverage

aten = torch.ops.aten
_ELEMENTWISE = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.tanh.default: "tanh", aten._to_copy.default: "to"}
_COPIES, _TURNS = (aten.clone.default, aten.alias.default), (aten.transpose.int, aten.permute.default)
_PICKS = (aten.slice.Tensor, aten.select.int)
_REARRANGEMENTS = (aten.view.default, aten._unsafe_view.default, *_PICKS, *_COPIES, *_TURNS)
# These reach for the data without going through the dispatcher.
_READERS = frozenset(
    {"data_ptr", "tolist", "numpy", "untyped_storage"}
    | {"__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"}
)
_WRITERS = frozenset(["apply_", "map_", "map2_"])
_WATCHERS = frozenset(["register_hook", "retain_grad", "requires_grad_", "requires_grad="])
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FILL = "_distfuse_fill"

Step = tuple[Any, ...]  # The name of a tensor's method that treats each logit alike, and its arguments.


class Product(NamedTuple):
    """`hidden @ weight.T + bias`, in `dtype`. Without a weight, `hidden` are the logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype


class Head(Protocol):
    """An output layer. Its logits are the sum of some products: one, unless it `adds` those of its adapters."""

    @property
    def adds(self) -> bool: ...

    def project(self, products: Sequence[Product]) -> Tensor:
        """All the logits."""

    def score(
        self, products: Sequence[Product], steps: Sequence[Step], target: Tensor, options: dict[str, Any]
    ) -> Tensor | None:
        """`F.cross_entropy` of the rows of logits after the steps, or None if that needs them all."""

    def own_classes(self, logits: Tensor) -> Tensor:
        """The columns that this rank's products make."""

    def report(self, message: str) -> None:
        """For `explain`."""


def evaluate(products: Sequence[Product], steps: Sequence[Step] = ()) -> Tensor:
    """What products and steps mean, in torch ops."""
    logits = _multiplied(*products[0])
    for product in products[1:]:
        logits = logits + _multiplied(*product)
    for method, *arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return logits


def _multiplied(hidden: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return hidden.clone(memory_format=torch.contiguous_format)
    return F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def factor_of(steps: Sequence[Step], dtype: torch.dtype) -> float | None:
    """What the steps multiply logits of this dtype by, or None if they do more than scale and widen."""
    factor = 1.0
    for method, *arguments in steps:
        if method in ("mul", "div") and arguments[0]:
            factor = factor * arguments[0] if method == "mul" else factor / arguments[0]
        elif method != "to" or torch.promote_types(dtype, arguments[0]) != arguments[0]:
            return None
    return factor


def postpone(hidden: Tensor, fill: Callable[[], None]) -> None:
    """These hidden states have their values only once `fill` has run. It changes no version, and may run again."""
    vars(hidden)[_FILL] = fill


def filled(hidden: Tensor) -> Tensor:
    if fill := vars(hidden).get(_FILL):
        fill()
    return hidden


def deferred(head: Head, product: Product, classes: int, may_be_freed: bool, scored: bool = False) -> Tensor:
    """If they are `scored`, the step has computed its own loss already."""
    if torch.is_inference_mode_enabled():  # Their views are ordinary tensors, so they must be too.
        with torch.inference_mode(False), torch.no_grad():
            return deferred(head, product, classes, may_be_freed, scored)
    return _Defer.apply(*product[:3], _Call(head, product, may_be_freed, scored=scored), classes)


@functools.cache
def _optimizer_steps() -> list[int]:
    """Holds a count of all optimizers' steps from now on. A fused one changes no version of what it writes to."""
    steps = [0]

    def count(*_details: Any) -> None:
        if not torch.compiler.is_compiling():
            steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


@dataclass(eq=False)
class _Call:
    """One call of a head, shared by all the lazy tensors made from it."""

    head: Head
    product: Product
    may_be_freed: bool
    fusable: bool = True
    scored: bool = False
    tracked: bool = field(default_factory=autograd_tracks)
    refusal: str = ""  # Why a cross-entropy was not fused.
    hooks: list[Callable[[Tensor], Any]] = field(default_factory=list)  # These only ask when backward begins.

    def __post_init__(self) -> None:
        hidden, weight, bias, dtype = self.product

        def lasting(x: Tensor | None) -> Tensor | None:
            """An optimizer may step, and FSDP may free the weight, before the logits are read."""
            if x is None:
                return None
            return x.detach().to(dtype, copy=True) if x.requires_grad or self.may_be_freed else x.detach()

        self.snapshot = Product(hidden.detach(), lasting(weight), lasting(bias), dtype)
        self._versions, self._parameters = self._versions_now(), self._parameters_now()
        # A write through `.data` or NumPy changes no version.
        pairs: list[Any] = [(x, y) for x, y in zip(self.product[:3], self.snapshot) if x is not None and _address(x)]
        pairs = [(x, y) for x, y in pairs if _FILL not in vars(x)]
        if weight is None or (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
            pairs = []  # Nobody else has such a `hidden`, and a CUDA graph cannot wait for an answer.
        self._copies = [(x, kept) for x, kept in pairs if _address(x) != _address(kept)]
        self._sums = [(kept, _checksum(kept)) for x, kept in pairs if _address(x) == _address(kept)]

    def check_snapshot(self) -> Callable[[], bool]:
        """Starts asking whether it still has its values. The answer waits for no work that is queued meanwhile."""
        answers = [send_to_host((_checksum(x) == sums).all()) for x, sums in self._sums]
        return lambda: self._versions == self._versions_now() and all(answer() for answer in answers)

    def is_unchanged(self, by_value: bool) -> bool:
        """Whether a loss may read the head itself, as it must for the gradient, in place of the snapshot."""
        if self._versions != self._versions_now() or self._parameters != self._parameters_now():
            return False
        return not by_value or (
            self.check_snapshot()() and all(torch.equal(x.detach().to(kept.dtype), kept) for x, kept in self._copies)
        )

    def _parameters_now(self) -> list[tuple[int, ...]]:
        parameters = [x for x in self.product[1:3] if x is not None]
        return [(version_of(x), _address(x), _optimizer_steps()[0] if x.requires_grad else 0) for x in parameters]

    def _versions_now(self) -> list[int]:
        return [version_of(x) for x in self.snapshot[:3] if x is not None]


def _address(x: Tensor) -> int:
    return x.data_ptr() if type(x) in (Tensor, torch.nn.Parameter) else 0  # `estimate` passes imagined tensors.


def _checksum(x: Tensor) -> Tensor:
    """The sum of each row's bits: one pass at the memory's speed, and exact in any order."""
    size = x.element_size()
    in_words = x.is_contiguous() and not (x.shape[-1] * size % 8 or x.storage_offset() * size % 8 or x.data_ptr() % 8)
    bits = x.view(_INTEGERS[8 if in_words else size])
    return bits.sum(-1, dtype=bits.dtype)


class _Term(NamedTuple):
    """A call's product, of the hidden states after `rows`."""

    call: _Call
    rows: tuple[Callable[[Tensor], Tensor], ...] = ()

    def then(self, function: Callable[[Tensor], Tensor]) -> _Term:
        return _Term(self.call, (*self.rows, function))

    def of(self, product: Product) -> Product:
        filled(self.call.product.hidden)
        hidden = product.hidden
        for function in self.rows:
            hidden = function(hidden)
        return Product(hidden, product.weight, product.bias, product.dtype)


@dataclass(eq=False)
class _Note:
    """How one lazy tensor comes about: as `steps` on the sum of `terms`, and also as `op` of its parent, if any.

    If `turned`, it is [sequences, classes, length], as a cross-entropy takes it. Unless autograd `tracked` all of
    that, any history that it has is someone else's, such as a custom function's, which a fused loss would bypass.
    """

    terms: tuple[_Term, ...]
    steps: tuple[Step, ...] = ()
    parent: _Note | None = None
    op: Callable[[Any], Tensor] = Tensor.detach
    detached: bool = False
    turned: bool = False
    tracked: bool = True
    value: Tensor | None = None

    def __post_init__(self) -> None:
        self.family: list[weakref.ref[_Note]] = self.parent.family if self.parent else []
        self.family.append(weakref.ref(self))
        if self.parent and self.parent.value is not None:  # Before anything else can happen to that.
            self.value = self.op(self.parent.value)

    @property
    def call(self) -> _Call:
        return self.terms[0].call

    def report(self, reader: str) -> None:
        """Before `compute`. A loss may have been fused already, and what is said must hold then too."""
        if self.call.product.weight is not None and (first := self.family[0]()) and first.value is None:
            why = self.call.refusal or f"`{reader}` read them: only a cross-entropy before that is fused with the head"
            self.call.head.report(f"all the logits were computed in a step with gradients, as {why}")

    def compute(self) -> None:
        """The whole family at once: after this, one of them may be written to, and its copies must not see that."""
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            for note in filter(None, [reference() for reference in self.family]):
                if note.value is None:
                    note.value = note.op(note.parent.value if note.parent else note._projected())

    def _projected(self) -> Tensor:
        checks = [term.call.check_snapshot() for term in self.terms]
        logits = self.call.head.project([term.of(term.call.snapshot) for term in self.terms])
        if not all(is_intact() for is_intact in checks):
            raise RuntimeError(
                "these logits were never computed, and the head or its input has since been changed in place: "
                "keep logits.clone(), made before that change"
            )
        for term in self.terms:
            term.call.fusable = False
        return logits


class _Defer(torch.autograd.Function):
    """Gives the lazy logits a history, for the uses that read them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Any, call: _Call, classes: int) -> Tensor:
        ctx.save_for_backward(None if weight is None else hidden, weight)
        ctx.head = call.head
        shadow = torch.empty((*hidden.shape[:-1], classes), dtype=call.product.dtype, device="meta")
        return LazyLogits(shadow, hidden.device, _Note((_Term(call),), tracked=call.tracked))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        if weight is None:
            return grad, None, None, None, None
        grad = ctx.head.own_classes(grad)
        rows = grad.reshape(-1, len(weight))
        return (
            grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.reshape(-1, weight.shape[1]).to(grad.dtype) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
            None,
        )


class LazyLogits(Tensor):
    note: _Note
    shadow: Tensor  # The same shape and strides on the meta device.

    @staticmethod
    def __new__(cls: type, shadow: Tensor, device: torch.device, note: _Note) -> LazyLogits:
        self = wrapper_tensor(cls, shadow, device)
        self.note, self.shadow = note, shadow
        return self

    def is_tracked(self) -> bool:
        """A custom function that marks a tensor as written to gives it another history, too."""
        return self.note.tracked and version_of(self) == 0

    def computed(self, reader: str) -> Tensor:
        if self.note.value is None:
            if self.requires_grad or self.note.call.product.hidden.requires_grad:
                self.note.report(reader)
            self.note.compute()
        assert self.note.value is not None
        return self.note.value

    def ordinary(self, reader: str) -> Tensor:
        """An ordinary tensor with the same memory and history."""
        self.computed(reader)
        return aten.alias(self)

    def follow_value(self) -> None:
        """After an operation in place, which may have given the value another shape."""
        value = self.note.value
        if value is not None and (_layout(value) != _layout(self.shadow) or value.device != self.device):
            memory = value.new_empty(value.untyped_storage().nbytes() // value.itemsize, device="meta")
            self.shadow = memory.as_strided(*_layout(value)[:3])
            with without_subclass_functions():
                self.data = LazyLogits(self.shadow, value.device, self.note)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__set__":
            name = f"{function.__self__.__name__}="
        with without_subclass_functions():
            if function is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if name in _READERS:
                return getattr(args[0].computed(name).detach().requires_grad_(args[0].requires_grad), name)(
                    *args[1:], **kwargs
                )
            if name in _WRITERS:
                function(*_values(args, name), **kwargs)
                return args[0]
            if name == "data=":
                function(*_values(args, "data"))
                return args[0].follow_value()
            if name in ("clone", "cpu") or (name == "to" and kwargs.get("copy")):  # Whoever copies them keeps them.
                args, kwargs = tree_map(lambda x: x.ordinary(name) if isinstance(x, LazyLogits) else x, (args, kwargs))
                return function(*args, **kwargs)
            if name == "__deepcopy__":
                return args[0].computed(name).clone()
            if name == "register_hook" and _ignores_the_gradient(args[1]):
                args[0].note.call.hooks.append(args[1])
            elif name in _WATCHERS:
                args[0].note.call.fusable = False
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # A view of an ordinary tensor must be an ordinary tensor.
            with outside_inference_mode():
                result = op.decompose(*args, **kwargs)  # In this mode, ops such as `reshape` arrive whole.
                return cls.__torch_dispatch__(op, _types, args, kwargs) if result is NotImplemented else result
        if isinstance(args[0], LazyLogits):
            lazy = _summed(*args) if op is aten.add.Tensor and not kwargs else _noted(args[0], op, args[1:], kwargs)
            if lazy is not None:
                return lazy
        values, options = _values((args, kwargs), op.__name__.partition(".")[0])
        result = op(*values, **options)
        for x in tree_leaves((args, kwargs)) if schema_of(op).is_mutable else ():
            if isinstance(x, LazyLogits):
                x.follow_value()
        return result


def _values(tree: Any, reader: str) -> Any:
    return tree_map(lambda x: x.computed(reader) if isinstance(x, LazyLogits) else x, tree)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _ignores_the_gradient(hook: Any) -> bool:
    """Data parallelism hooks a model's outputs to learn that backward begins, which a fused loss can tell it too."""
    return isinstance(getattr(hook, "__self__", None), GradientAverage) or is_fsdp_hook(hook)


def _noted(logits: LazyLogits, op: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> LazyLogits | None:
    """The lazy result of an op, if the op treats every token's row of logits alike."""
    parent = logits.note
    known = op in _ELEMENTWISE or op in (_COPIES if parent.turned else _REARRANGEMENTS)
    if op is not aten.detach.default and (
        not known or parent.value is not None or any(isinstance(x, Tensor) for x in rest)
    ):
        return None
    if kwargs.get("device", logits.device) != logits.device:
        return None
    if op is aten.select.int and rest[0] in (-1, logits.shadow.dim() - 1):
        return None
    shadow = op(logits.shadow, *rest, **{key: x for key, x in kwargs.items() if key != "device"})
    if op is aten._to_copy.default and shadow.dtype == logits.shadow.dtype:  # No cast, but a copy to keep.
        return None
    if op in _TURNS:
        dims = rest[0] if op is aten.permute.default else [0, *sorted((dim % 3 for dim in rest), reverse=True)]
        if shadow.dim() != 3 or [dim % 3 for dim in dims] != [0, 2, 1]:
            return None
    elif shadow.dim() < 2 or shadow.shape[-1] != logits.shadow.shape[-1] or not shadow.is_floating_point():
        return None

    def apply(x: Tensor) -> Tensor:
        return op(x, *rest, **kwargs)

    terms, steps = parent.terms, parent.steps
    if op in _ELEMENTWISE:
        steps += ((_ELEMENTWISE[op], *([shadow.dtype] if op is aten._to_copy.default else rest)),)
    elif shadow.shape != logits.shadow.shape and op not in _TURNS:
        rows = apply if op in _PICKS else lambda x: x.reshape(*shadow.shape[:-1], x.shape[-1])
        terms = tuple(term.then(rows) for term in terms)
    detached, turned = parent.detached or op is aten.detach.default, parent.turned or op in _TURNS
    tracked = logits.is_tracked() and autograd_tracks()
    return LazyLogits(shadow, logits.device, _Note(terms, steps, parent, apply, detached, turned, tracked))


def _summed(left: LazyLogits, right: Any) -> LazyLogits | None:
    """The lazy sum of a head's logits and its adapter's. It has no parent: one projection computes it."""
    head = left.note.call.head
    if not (head.adds and isinstance(right, LazyLogits) and right.note.call.head == head and left.shape == right.shape):
        return None
    terms: list[_Term] = []
    for note in (left.note, right.note):
        if note.value is not None or note.detached or note.turned:
            return None
        for term in note.terms:
            factor = factor_of(note.steps, term.call.product.dtype)
            if factor is None or (factor != 1 and term.call.product.bias is not None):
                return None
            terms.append(term if factor == 1 else term.then(functools.partial(torch.mul, other=factor)))
    shadow, tracked = left.shadow + right.shadow, left.is_tracked() and right.is_tracked() and autograd_tracks()
    if not shadow.is_contiguous():
        return None
    note = _Note(tuple(terms), (("to", shadow.dtype),), op=lambda x: x.to(shadow.dtype), tracked=tracked)
    return LazyLogits(shadow, left.device, note)


def _refusal(logits: LazyLogits, target: Tensor) -> str:
    note, shape = logits.note, logits.shadow.shape
    if len(shape) != 2 + note.turned or target.shape != shape[::2] or target.dtype != torch.int64:
        return "their cross-entropy is not over rows of logits with a class index for each"
    if not all(term.call.fusable for term in note.terms):
        return "a hook watches them, or their gradient is kept"  # Or they are computed, and that was reported.
    if not logits.is_tracked() and logits.requires_grad and torch.is_grad_enabled():
        return "they pass through a torch.autograd.Function first, such as DDP's for find_unused_parameters"
    # A training step's own loss does not wait for a GPU. In eager too, a write before backward spoils the gradients.
    trains = logits.requires_grad and torch.is_grad_enabled() and not note.call.scored
    if not all(term.call.is_unchanged(by_value=logits.is_cpu or not trains) for term in note.terms):
        return "the head or its input changed before their cross-entropy"
    return ""


def _fused_loss(input: Any, target: Tensor, **options: Any) -> Tensor | None:
    if not isinstance(input, LazyLogits):
        return None
    note, steps = input.note, input.note.steps
    if refusal := _refusal(input, target):
        note.call.refusal = refusal
        return None
    if torch.is_autocast_enabled(input.device.type):
        steps += (("to", torch.promote_types(input.dtype, torch.float32)),)
    with (
        torch.set_grad_enabled(input.requires_grad and torch.is_grad_enabled()),
        torch.autocast(input.device.type, enabled=False),
    ):
        terms = [term.then(lambda x: x.flatten(0, 1)) for term in note.terms] if note.turned else note.terms
        loss = note.call.head.score([term.of(term.call.product) for term in terms], steps, target.flatten(), options)
        if loss is None:
            return None
        note.call.scored = True
        for hook in note.call.hooks if loss.requires_grad else ():
            loss.register_hook(hook)
        return loss.view(target.shape) if note.turned and loss.dim() else loss
