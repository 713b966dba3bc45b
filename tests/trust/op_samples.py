"""PyTorch's own op samples through `jit(strict=True)`, forward and backward: `python -m tests.trust.op_samples -h`."""

import argparse
import os
import random
import sys
import warnings
from collections import Counter

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import distfuse
from distfuse.compile.errors import CompileError
from tests.support import DEVICE, TOLERANCE
from tests.trust.building import build_for_gpu

DTYPES = ("float32", "bfloat16", "int64", "bool")
# Their results are uninitialized memory, or random numbers that a kernel draws in its own way.
UNSPECIFIED = ("empty", "dropout", "resize_", "multi_head_attention_forward")
OPS = {op.full_name: op for op in op_db if not any(word in op.name for word in UNSPECIFIED)}


def observe(function, tensors, widen=False):
    """Outputs, gradients and the arguments afterwards."""

    def copy(x):
        dtype = torch.float32 if widen and x.dtype == torch.bfloat16 else x.dtype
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
    """Half precision may side with float32 where eager rounds more often than a fusion does."""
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


def check(op, sample, symbolic=False, for_gpu=False):
    """Says how the sample went, or raises."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    slots = [n for n, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
    tensors, target = [leaves[n] for n in slots], op.get_op()
    others = [None if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def function(*given):
        filled = list(others)
        for n, tensor in zip(slots, given):
            filled[n] = tensor
        args, kwargs = tree_unflatten(filled, structure)
        return target(*args, **kwargs)

    def run_compiled(*given):
        for tensor in given if symbolic else ():
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
        return compiled(*given)

    try:
        want = observe(function, tensors)
        wider = observe(function, tensors, True) if any(x.dtype == torch.bfloat16 for x in tensors) else want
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
    assert_agrees(got, want, wider)
    explanation = distfuse.explain(compiled)
    if for_gpu:
        build_for_gpu(compiled)
    return "agreed, with kernels" if explanation.fusions else "agreed, through torch"


def samples_of(name, dtype, most, seed):
    op, dtype = OPS[name], getattr(torch, dtype)
    if not op.supports_dtype(dtype, DEVICE):
        return []
    torch.manual_seed(seed)
    tracked = op.supports_autograd and dtype in op.supported_backward_dtypes(DEVICE) and dtype.is_floating_point
    samples = list(op.sample_inputs(DEVICE, dtype, requires_grad=tracked))
    return random.Random(f"{name} {dtype} {seed}").sample(samples, min(most, len(samples)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="names in op_db; all by default")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most this many for each op and dtype")
    parser.add_argument("--shard", default="0/1", help="K/N runs every Nth case, from number K")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--symbolic", action="store_true", help="compile for sizes that vary")
    parser.add_argument("--build", type=float, default=0, help="without a GPU, compile this share for sm_90 too")
    options = parser.parse_args()
    os.environ.setdefault("DISTFUSE_EXECUTOR", "triton" if DEVICE == "cuda" else "interpreter")
    warnings.simplefilter("ignore")
    cases = [(name, dtype) for name in options.ops or OPS for dtype in options.dtypes]
    chance, counts = random.Random(options.seed), Counter()
    chance.shuffle(cases)
    first, step = map(int, options.shard.split("/"))
    try:
        for name, dtype in cases[first::step]:
            for sample in samples_of(name, dtype, options.samples, options.seed):
                try:
                    outcome = check(OPS[name], sample, options.symbolic, chance.random() < options.build)
                    print(f"{name} {dtype}: {outcome}", flush=True)
                except Exception as error:
                    outcome, reason = "FAILED", " ".join(str(error).split())[:400]
                    print(f"{name} {dtype}: FAILED {type(error).__name__}: {reason} {sample.summary()}", flush=True)
                counts[outcome] += 1
            torch.compiler.reset()
    finally:
        print(dict(counts))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main())
