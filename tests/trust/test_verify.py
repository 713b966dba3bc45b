"""`DISTFUSE_VERIFY` names each fault that is planted here, and raises no alarm without one."""

import dataclasses
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.capture import recurrences
from distfuse.capture.patterns import (
    attention,
    complex_numbers,
    cross_entropy,
    experts,
    loss,
    routers,
    written_attention,
)
from distfuse.compile import ops, pipeline, tensors
from distfuse.compile.codegen import kernels as kernel_source
from distfuse.compile.ir import Graph, TensorType, rebuild, with_args
from distfuse.compile.library import LIBRARY
from distfuse.compile.passes import linears, simplify, thin
from distfuse.compile.pointwise import POINTWISE, Pointwise
from distfuse.compile.schedule import steps
from distfuse.compile.verifying.evaluating import Evaluation
from tests.support import DEVICE, TOLERANCE, assert_as_eager, data, indices, leaf, llama, tokens, train_step

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("error:DISTFUSE_VERIFY")


@pytest.fixture
def verifying(kernels, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")


def two_kernels(x, weight):
    hidden = x.tanh() @ weight
    return hidden.sin()


@pytest.mark.parametrize(
    ("op", "wrong", "line"),
    [
        ("sin", "P.sin({0}) * 1.001", "hidden.sin()"),
        ("cos", "P.cos({0}) * 1.001", "hidden.sin()"),
        ("tanh", "float('nan') * {0}", "x.tanh()"),
    ],
)
def test_verify_names_the_line_of_the_first_kernel_that_is_off(op, wrong, line, verifying, uncached, monkeypatch):
    monkeypatch.setitem(POINTWISE, op, Pointwise(POINTWISE[op].reference, wrong))
    with pytest.raises(ArithmeticError, match=f"kernel fused_{op}") as caught:
        distfuse.jit(two_kernels, strict=True)(leaf(9, 8), data(8, 7)).sum().backward()
    first_line = str(caught.value).splitlines()[1]
    assert Path(__file__).name in first_line and line in first_line


def test_verify_sees_a_wrong_partial_sum(verifying, uncached, monkeypatch):
    monkeypatch.setitem(kernel_source.COMBINE, "sum", "{1} + {0} * 0.5")
    with pytest.raises(ArithmeticError, match="fused_sum"):
        distfuse.jit(lambda x: x.sum(0), strict=True)(data(3000, 9))


def test_verify_accepts_a_variance_whose_terms_cancel(verifying):
    """Eager is no judge of it: on a GPU it keeps a running mean in float32, which is rounded to 0.001 at each step."""
    compiled = distfuse.jit(lambda x: (x + 1e4).var(0), strict=True)
    torch.manual_seed(0)
    for x in (data(300, 9), data(7, 9)):
        want, close = (x + 1e4).double().var(0).float(), TOLERANCE[torch.float32]
        torch.testing.assert_close(compiled(x), want, rtol=close, atol=close)


def test_verify_accepts_overflow_scatters_and_changing_sizes(verifying):
    def function(x, ids):
        return (x * 60).exp(), x.index_add(0, ids, x[ids]), x.sum(), x.argmax(1), x.log()

    assert_as_eager(function, *(lambda n=n: (data(n, 9), indices(5, 11)) for n in (300, 7)))


def test_verify_accepts_a_backward_that_looks_for_the_maximum_again(verifying):
    assert_as_eager(lambda x: x.sigmoid().amax(1), lambda: (leaf(64, 16),))


def test_verify_accepts_a_training_step_with_adapters_and_dropout(verifying):
    model = distfuse.jit(llama(torch.bfloat16, layers=2, lora_dropout=0.1), strict=True)
    assert train_step(model, tokens())[1].isfinite().all()
    launchers = [text for graph in distfuse.explain(model).graphs for text in graph.stages.values() if "run(" in text]
    assert launchers and all(text.count("compare(") == len(re.findall(r"kernel\d+\(", text)) for text in launchers)


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "yes")
    with pytest.raises(Exception, match="DISTFUSE_VERIFY is 'yes': set it to 0 or 1"):
        distfuse.jit(lambda x: x + 1)(data(3))


def first_line(function, arguments, culprit, **options):
    """The line that is blamed in a training step."""
    torch.manual_seed(0)
    with pytest.raises(ArithmeticError, match=culprit) as caught:
        distfuse.jit(function, strict=True, **options)(*arguments()).float().square().sum().backward()
    line = str(caught.value).splitlines()[1]
    assert Path(__file__).name in line
    return line


def a_little_off(function):
    """By less than a rounding to bfloat16."""

    @functools.wraps(function)
    def wrong(*args, **kwargs):
        right = function(*args, **kwargs)
        if torch.is_tensor(right):
            return right * 1.002
        return right[0] * 1.002, *right[1:]

    return wrong


def attends(q, k, v):
    q = q.sin()
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return out.cos()


def attends_with_a_cap(q, k, v):
    weights = (q.sin() @ k.mT).tanh().softmax(-1)
    out = weights @ v
    return out.cos()


def attends_as_written(q, k, v):
    q = F.scaled_dot_product_attention(q, k, v)
    weights = (q @ k.mT / 3).softmax(-1)
    return (weights @ v).cos()


def scores_a_head(x, weight, labels):
    logits = F.linear(x.sin(), weight)
    return F.cross_entropy(logits, labels, reduction="none").cos()


def scores_logits(x, weight, labels):
    logits = F.linear(x, weight).sin()
    return F.cross_entropy(logits, labels).cos()


def routes(x, weights, scores):
    best = scores.sin().topk(2)[0]
    rows, ends = (x * best[:, :1]).to(BF16), torch.tensor([3, 8], dtype=torch.int32, device=x.device)
    out = torch._grouped_mm(rows, weights, ends)
    return out.cos()


def routes_with_an_adapter(x, weights, _scores):
    ends = torch.tensor([3, 8], dtype=torch.int32, device=x.device)
    adapted = torch.baddbmm(weights, weights[:, :, :2].sin(), weights[:, :2].cos())
    out = torch._grouped_mm(x, adapted, ends)
    return out.cos()


def recurs(q, k, v):
    k = recurrences.causal_convolution(k[0].sin(), v[0, 0, :3], None)[None] / 4
    out = recurrences.delta_rule(q, k, v, -q[..., 0].mT.exp(), v[..., 0].mT.sigmoid(), None, False)[0]
    return out.cos()


def rotates(x, turn):
    turned = torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(turn))
    return turned.cos()


def heads(dtype=BF16):
    return [leaf(1, 2, 5, 8, dtype=dtype) for _ in range(3)]


def head(classes=11, dtype=BF16):
    return leaf(5, 8, dtype=dtype), leaf(classes, 8, dtype=dtype), indices(classes, 5)


def routing():
    return leaf(8, 16, dtype=BF16), leaf(2, 16, 8, dtype=BF16), leaf(8, 5)


# What to break, a program that it is used on, and part of the line that must be named.
COARSE = {
    "fuse_attention": (attention, "attend", attends, heads, "out = F.scaled"),
    "fuse_written_attention": (written_attention, "attend_as_written", attends_as_written, heads, "weights @ v"),
    "fuse_head_and_loss": (loss._HeadLoss, "backward", scores_a_head, head, "F.cross_entropy"),
    "fuse_cross_entropy": (cross_entropy._Loss, "backward", scores_logits, head, "F.cross_entropy"),
    "fuse_router": (routers._Largest, "backward", routes, routing, "topk"),
    "fuse_experts": (experts._GroupedMatmul, "forward", routes, routing, "grouped_mm"),
    "make_real": (complex_numbers, "_compute", rotates, lambda: (leaf(3, 4, 2), leaf(3, 4, 2)), "turned = "),
}


@pytest.mark.parametrize("rewrite", COARSE)
def test_verify_names_a_wrong_rewrite_before_autodiff(rewrite, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    owner, name, function, arguments, line = COARSE[rewrite]
    wrong = a_little_off(getattr(owner, name))
    monkeypatch.setattr(owner, name, staticmethod(wrong) if isinstance(owner, type) else wrong)
    assert line in first_line(function, arguments, f"rewrite {rewrite} ")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shapes = [(16, 16), (16, 16), (2, 16)]
        self.a, self.b, self.down = (torch.nn.Parameter(data(*shape, dtype=BF16) / 4) for shape in shapes)

    def forward(self, x):
        x = x.tanh()
        gated = (x @ self.a.T).sin() * (x @ self.b.T)
        low = (gated * 3) @ self.down.T
        dropped = F.dropout(low, 0.3)
        again = F.dropout(dropped.cos(), 0.3)
        outer = (again[:, :, None] @ low[:, None]).sum(0)
        return outer.exp() / 4


def changing(function, op, change):
    """A pass that also replaces the first value of this op."""

    @functools.wraps(function)
    def wrong(graph, *args, **kwargs):
        graph = function(graph, *args, **kwargs)
        first = next(value for value in graph.values if op(value))
        return rebuild(graph, lambda x, new: change(with_args(x, [new[arg] for arg in x.args])) if x is first else None)

    return wrong


def scaling(name, op, owner=pipeline):
    return owner, name, changing(getattr(owner, name), op, lambda value: tensors.mul(value, 1.002))


def with_another_seed_saved(graph, results, mutated, partition=pipeline.partition):
    split = partition(graph, results, mutated)
    outputs = [tensors.apply("xor", x, 1) if x.dtype == torch.int64 else x for x in split.forward.outputs]
    outputs = [x if x in split.forward.outputs else ops.store(x, strides=()) for x in outputs]
    return dataclasses.replace(split, forward=Graph.of(split.forward.inputs, outputs))


PASSES = {
    "merge_contractions": (
        *scaling("merge_contractions", lambda x: x.op == "matmul" and x.shape == (2, 2)),
        "outer = ",
    ),
    "simplify": (simplify, "RULES", simplify.RULES | {"div": [lambda _, a, b: tensors.mul(a, 0.2505)]}, "/ 4"),
    "merge_linears": (linears, "_stacked", lambda x, stacked=linears._stacked: stacked(x[::-1]), "gated = "),
    "fuse_thin_products": (thin, "_unscaled", lambda x, unscaled=thin._unscaled: (unscaled(x)[0], 1.0), "low = "),
    "share_seeds": (
        pipeline,
        "share_seeds",
        changing(pipeline.share_seeds, lambda x: x.op == "xor", lambda x: x.args[0]),
        "again = ",
    ),
    "pin_rounding": (*scaling("pin_rounding", lambda x: x.op == "sin"), "gated = "),
    "partition": (pipeline, "partition", with_another_seed_saved, "F.dropout"),
    "schedule": (*scaling("assemble_operands", lambda x: x.op == "cos", steps), "again = "),
}


@pytest.mark.parametrize("name", PASSES)
def test_verify_names_a_wrong_pass(name, uncached, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    *patch, line = PASSES[name]
    monkeypatch.setattr(*patch)
    torch.manual_seed(0)
    assert line in first_line(Layer(), lambda: [leaf(6, 16, dtype=BF16)], f"rewrite {name} ")


def projects(x, weight):
    return F.linear(x, weight)


wide_heads, wide_head = functools.partial(heads, torch.float32), functools.partial(head, dtype=torch.float32)
# Which result to break, and a program that makes the call.
CALLS = {
    "attention": (0, attends, wide_heads),
    "attention_backward": (1, attends, wide_heads),
    "modified_attention": (0, attends_with_a_cap, wide_heads),
    "modified_attention_backward": (1, attends_with_a_cap, wide_heads),
    "causal_convolution": (0, recurs, wide_heads),
    "delta_rule": (0, recurs, wide_heads),
    "delta_rule_backward": (1, recurs, wide_heads),
    "linear_cross_entropy": (1, scores_a_head, wide_head),
    "linear_cross_entropy_weight_grads": (0, scores_a_head, wide_head),
    "softmax_statistics": (1, scores_logits, lambda: wide_head(9000)),
    "grouped_matmul": (0, routes, routing),
    "adapted_grouped_matmul": (0, routes_with_an_adapter, routing),
    "grouped_outer": (0, routes, routing),
    "fp8_matmul": (0, projects, lambda: (leaf(8, 256, dtype=BF16), torch.nn.Parameter(leaf(256, 256, dtype=BF16)))),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_verify_names_a_wrong_library_call(name, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    function, (result, program, arguments) = LIBRARY[name].run, CALLS[name]

    @functools.wraps(function)
    def wrong(*args, **kwargs):
        results = function(*args, **kwargs)
        results[result][..., -1] *= 1.2 if results[result].dtype == BF16 else 1.002
        return results

    monkeypatch.setitem(LIBRARY, name, dataclasses.replace(LIBRARY[name], run=wrong))
    line = first_line(program, arguments, f"library call {name} ", precision="fp8" if name == "fp8_matmul" else None)
    assert re.search("linear|dot_product_attention|cross_entropy|grouped_mm|recurrences|weights @ v", line)


def test_verify_accepts_ties_cancellation_and_hidden_rows_and_leaves_no_trace(monkeypatch):
    def awkward(x, weights, scores, q, bias):
        hidden = torch.ones(5, 5, dtype=torch.bool, device=DEVICE).triu()
        keys = checkpoint(lambda q: F.dropout(q.cos()), q, use_reentrant=False) + bias  # Its gradient is rounding.
        out = ((q @ keys.mT) * 0.3).masked_fill(hidden, -1e9).softmax(-1) @ (q + torch.randn_like(q))
        x.detach().mul_(2)
        return routes(x, weights, scores * 0), out

    def step():
        torch.manual_seed(0)
        arguments = *routing(), leaf(1, 2, 5, 8), leaf(8)
        results = distfuse.jit(awkward, strict=True)(*arguments)
        gradients = torch.autograd.grad(sum(x.square().sum() for x in results), arguments)
        return results, gradients, arguments, torch.rand(1, device=DEVICE)

    unverified = step()
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    torch.testing.assert_close(step(), unverified, rtol=0, atol=0)


def test_evaluating_a_graph_runs_no_collective():
    x = ops.input_(TensorType((2, 3), torch.float32), (3, 1))
    gather, wait = "_c10d_functional.all_gather_into_tensor.default", "_c10d_functional.wait_tensor.default"
    gathered = [TensorType((4, 3), torch.float32)]
    (y,) = tensors.call(wait, tensors.call(gather, [x, 2, "no such group"], gathered, ordered=True), gathered)
    (got,) = Evaluation({}, torch.device(DEVICE)).outputs(Graph.of([x], [y]), [given := data(2, 3)])
    assert torch.equal(got, given.double().repeat(2, 1))


def test_what_does_not_fit_in_memory_is_named_as_unchecked(monkeypatch):
    def refuse(*_args, **_kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    monkeypatch.setattr(Evaluation, "outputs", refuse)
    with pytest.warns(RuntimeWarning, match="did not check the rewrites of the graph at .*x.tanh.*smaller batch"):
        assert_as_eager(two_kernels, lambda: (leaf(9, 8), data(8, 7)))


def test_without_the_variable_a_plan_holds_no_check():
    stages = assert_as_eager(attends, wide_heads).graphs[0].stages.values()
    assert any("= attention(" in text and "run(" in text for text in stages)
    assert not any("verifie" in text for text in stages)
