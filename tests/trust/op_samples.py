"""PyTorch's own op samples through `jit(strict=True)`, forward and backward: `python -m tests.trust.op_samples -h`."""

import argparse
import contextlib
import functools
import random
import re
import sys

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import distfuse
from distfuse.capture.backend import DECOMPOSED
from distfuse.compile.errors import CompileError
from distfuse.compile.lowering.table import lowering_for
from distfuse.internals.tracing_api import decompositions
from tests.support import DEVICE, TOLERANCE
from tests.trust import hunting
from tests.trust.building import build_for_gpu

DTYPES = ("float32", "bfloat16", "int64", "bool")
# Their results are uninitialized memory, or random numbers that a kernel draws in its own way.
UNSPECIFIED = ("empty", "dropout", "resize_", "multi_head_attention_forward")
# After the output and its log-sum-exp come a generator's state, which is uninitialized memory without dropout.
FIRST_TWO_RESULTS = ("torch.ops.aten._efficient_attention_forward", "torch.ops.aten._flash_attention_forward")
WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.float32: torch.float64}
OPS = {op.full_name: op for op in op_db if not any(word in op.name for word in UNSPECIFIED)}


def observe(function, tensors, widen=False):
    """Outputs, gradients and the arguments afterwards."""

    def copy(x):
        dtype = WIDER.get(x.dtype, x.dtype) if widen else x.dtype
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad)

    arguments = list(map(copy, tensors))
    torch.manual_seed(0)
    outputs = tree_leaves(function(*arguments))
    roots = [x for x in outputs if torch.is_tensor(x) and x.requires_grad]
    leaves = [x for x in arguments if x.requires_grad]
    torch.manual_seed(0)
    upstream = [torch.randn(x.shape).bfloat16().to(x.device, x.dtype) for x in roots]
    gradients = torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots and leaves else ()
    return [*outputs, *gradients, *arguments]


def assert_agrees(got, want, wider):
    """An element may side with eager in a wider dtype, as eager can be the one that rounds more often."""
    tolerance = max(TOLERANCE.get(x.real.dtype, 0) for x in [*want, torch.tensor(0)] if torch.is_tensor(x))
    for a, b, c in zip(got, want, wider, strict=True):
        if not torch.is_tensor(b) or not (b.is_floating_point() or b.is_complex()) or b.layout != torch.strided:
            torch.testing.assert_close(a, b, equal_nan=True)
            continue
        assert torch.is_tensor(a) and (a.shape, a.dtype) == (b.shape, b.dtype), f"{a!r} is not like {b!r}"
        sizes = b.detach().abs().nan_to_num(0, 0, 0).flatten()
        floor = tolerance * max(1, float(sizes.median()) if b.numel() else 0)
        near = [torch.isclose(a, x.to(a.dtype), tolerance, floor, equal_nan=True) for x in (b, c)]
        off = ~(near[0] | near[1])
        assert not off.any(), f"{a[off][:4].tolist()} is not {b[off][:4].tolist()}, at {int(off.sum())} of {b.numel()}"


def as_function(op, sample, widen=False):
    """A function of the sample's tensors, and those. Spelled out, as Dynamo takes long to trace a tree's traversal."""
    tensors, names = [], {"target": op.get_op()}

    def spell(x):
        if torch.is_tensor(x):
            tensors.append(x)
            return f"x{len(tensors) - 1}"
        if type(x) in (list, tuple):
            return ("[{}]" if type(x) is list else "({})").format("".join(f"{spell(element)}, " for element in x))
        names[name := f"constant{len(names)}"] = WIDER.get(x, x) if widen and isinstance(x, torch.dtype) else x
        return name

    arguments = [*map(spell, (sample.input, *sample.args)), *(f"{key}={spell(x)}" for key, x in sample.kwargs.items())]
    call = f"target({', '.join(arguments)}){'[:2]' * (op.name in FIRST_TWO_RESULTS)}"
    return eval(f"lambda {', '.join(f'x{n}' for n in range(len(tensors)))}: {call}", names), tensors


def is_lowered(op, sample):
    """Whether forward calls only ops that have a lowering or a decomposition."""
    (function, tensors), called = as_function(op, sample), set()

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, target, _types, args=(), kwargs=None):
            called.add(target)
            return target(*args, **kwargs or {})

    with contextlib.suppress(Exception), Listener():
        function(*(x.detach().clone() for x in tensors))
    names = {target: f"{target._schema.name}.{target._overloadname}" for target in called}
    decomposed = decompositions(DECOMPOSED, lowering_for)
    return all(x in decomposed or lowering_for(re.sub(r"_\.", ".", name)) for x, name in names.items())


def _transposed(x):
    """The same elements, with the dimensions in memory in the opposite order."""
    if x.layout != torch.strided:
        return x
    order = tuple(reversed(range(x.dim())))
    return x.permute(order).contiguous().permute(order)


def _divides_by_zero(function, tensors):
    """On integers. Eager refuses that on a CPU, and gives any number on a GPU."""
    try:
        function(*(x.detach().cpu().clone() for x in tensors))
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def assert_within_eagers_spread(got, want, wider, run_eager):
    """On a GPU, eager leaves parts of some gradients uninitialized, and adds up others with atomics in bf16."""
    again = run_eager()
    torch.use_deterministic_algorithms(True, warn_only=True)  # This fills new memory with NaN.
    try:
        filled = run_eager()
    finally:
        torch.use_deterministic_algorithms(False)
    got = list(got)
    for n, (a, b, c, d, e) in enumerate(zip(got, want, wider, again, filled, strict=True)):
        if torch.is_tensor(b) and b.is_floating_point() and (a.shape, a.dtype) == (b.shape, b.dtype):
            unset = e.isnan() & ~(b.isnan() & d.isnan())
            ours, eager, exact, other = (x.double().masked_fill(unset, 0) for x in (a, b, c, d))
            as_close = (eager - other).norm() > 0 and (ours - exact).norm() <= 1.5 * (eager - exact).norm()
            got[n] = b if as_close else torch.where(unset, b, a)
    assert_agrees(got, want, wider)


def check(op, sample, symbolic=False, for_gpu=False, transposed=False):
    """Says how the sample went, or raises."""
    function, tensors = as_function(op, sample)
    tensors = list(map(_transposed, tensors)) if transposed else tensors

    def run_compiled(*given):
        for tensor in given if symbolic else ():
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
        return compiled(*given)

    try:
        want = observe(function, tensors)
    except Exception:
        return "refused by eager"
    compiled = distfuse.jit(function, strict=True)
    try:
        got = observe(run_compiled, tensors)
    except CompileError as error:
        # Torch's tracer lacks some shape rules. Such a region runs eagerly, and says so.
        if "stage '" in str(error) and "stage 'traced'" not in str(error):
            raise
        return "declined"
    try:
        assert_agrees(got, want, want)
    except AssertionError:
        if _divides_by_zero(function, tensors):
            return "refused by eager"
        wider = want
        with contextlib.suppress(RuntimeError):
            wider = observe(as_function(op, sample, widen=True)[0], tensors, widen=True)
        try:
            assert_agrees(got, want, wider)
        except AssertionError:
            if distfuse.explain(compiled).fusions:
                raise
            assert_within_eagers_spread(got, want, wider, lambda: observe(function, tensors))
            return "eager does not repeat itself"
    explanation = distfuse.explain(compiled)
    if for_gpu:
        build_for_gpu(compiled)
    return "agreed, with kernels" if explanation.fusions else "agreed, through torch"


def samples_of(name, dtype, most, seed):
    """Samples with their numbers, in an order that the seed picks. Their contents do not depend on it."""
    op, dtype = OPS[name], getattr(torch, dtype)
    if not op.supports_dtype(dtype, DEVICE):
        return []
    torch.manual_seed(0)
    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE) and dtype.is_floating_point
    # Not `sample_inputs`, which searches the whole stack for a unittest.
    samples = list(enumerate(op.sample_inputs_func(op, DEVICE, dtype, tracked)))
    random.Random(f"{name} {dtype} {seed}").shuffle(samples)
    return samples[:most]


def items_of(options, case):
    op, group = OPS[case[0]], "symbolic-" * options.symbolic + "transposed-" * options.transposed + "samples"
    for number, sample in samples_of(*case, options.samples, options.seed):
        if not options.lowered or is_lowered(op, sample):
            key = f"{group} {' '.join(case)} {number}"
            for_gpu = random.Random(f"{key} {options.seed}").random() < options.build
            yield (
                key,
                sample.summary(),
                functools.partial(check, op, sample, options.symbolic, for_gpu, options.transposed),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="names in op_db; all by default")
    parser.add_argument(
        "--dtypes", nargs="+", default=DTYPES, choices=(*DTYPES, "float16", "float64", "int32", "uint8")
    )
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most this many for each op and dtype")
    parser.add_argument("--lowered", action="store_true", help="only those that call no op which runs through torch")
    parser.add_argument("--shard", default="0/1", help="K/N runs every Nth op and dtype, from number K")
    parser.add_argument("--symbolic", action="store_true", help="compile for sizes that vary")
    parser.add_argument("--transposed", action="store_true", help="reverse the order of dimensions in memory")
    parser.add_argument("--build", type=float, default=0, help="without a GPU, compile this share for sm_90 too")
    hunting.add_options(parser)
    options = parser.parse_args()
    if unknown := [name for name in options.ops if name not in OPS]:
        parser.error(f"op_db has no {', '.join(unknown)}")
    first, step = map(int, options.shard.split("/"))
    cases = [(name, dtype) for name in options.ops or OPS for dtype in options.dtypes]
    random.Random(0).shuffle(cases)
    return bool(hunting.hunt(cases[first::step], functools.partial(items_of, options), options)[hunting.FAILED])


if __name__ == "__main__":
    sys.exit(main())
