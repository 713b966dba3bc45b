"""What a caller can observe of a compiled function is what eager PyTorch would show."""

import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.capture import region
from distfuse.capture.calling import CompiledGraph
from tests.support import DEVICE, assert_as_eager, data, leaf


def test_writes_reach_arguments_however_they_overlap(executor):
    def function(a, b):
        before = b.sum(1)
        a.mul_(2)
        b[0].add_(1)
        return before, a + b

    def cut(*starts):
        whole = data(6, 7)
        return tuple(whole[row : row + 4, column : column + 3] for row, column in starts)

    def twice():
        return (data(4, 3),) * 2

    apart = [lambda: (data(6, 7)[:4, :3], data(6, 7)[:4, :3])]
    assert_as_eager(function, *apart, lambda: cut((0, 0), (1, 1)), lambda: cut((2, 4), (0, 3)), twice, *apart)


def test_a_write_to_an_argument_with_a_history_is_differentiated(executor):
    def inner(x, y):
        return x.mul_(y).sin()

    def gradients(function):
        torch.manual_seed(0)
        a, b = leaf(5), leaf(5)
        written = a * 2
        return torch.autograd.grad(function(written, b).sum() + written.square().sum(), (a, b))

    torch.testing.assert_close(gradients(distfuse.jit(inner, strict=True)), gradients(inner))


def test_backward_sees_an_argument_as_it_was_before_the_write(executor):
    def function(x, state):
        y = x * state.clone()
        state.add_(1)
        return y

    assert_as_eager(function, lambda: (leaf(5), data(5)))


@pytest.mark.parametrize("tracked", [False, True])
def test_outputs_share_memory_exactly_where_eager_ones_do(tracked, executor):
    def function(x):
        y = x.exp()
        return x[1:], x.clone(), y, y.t(), y.detach(), x.exp(), x * 1

    def sharing(f, rows):
        x = data(rows + 1, 3)[1:].requires_grad_(tracked)
        tensors = [x, *f(x)]
        return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]

    compiled = distfuse.jit(function, strict=True)
    assert [sharing(compiled, rows) for rows in (4, 5)] == [sharing(function, 4)] * 2
    assert_as_eager(function, *(lambda n=n: (data(n, 3)[1:].requires_grad_(tracked),) for n in (4, 6)))


def test_an_output_may_be_written_to_before_backward(executor):
    def function(x, w):
        return (x @ w).sin() * 2

    def gradient(f):
        torch.manual_seed(0)
        x, w = leaf(3, 4), leaf(4, 4)
        return torch.autograd.grad(f(x, w).add_(1).sum(), w)

    torch.testing.assert_close(gradient(distfuse.jit(function, strict=True)), gradient(function))


def test_an_unused_output_gives_no_gradient_and_no_nan(executor):
    compiled = distfuse.jit(lambda x, y: (x * 2, (x * y).sqrt()), strict=True)
    x, y = torch.zeros(3, device=DEVICE, requires_grad=True), leaf(3)
    compiled(x, y)[0].sum().backward()
    assert x.grad.tolist() == [2, 2, 2] and y.grad is None


def test_an_output_returned_twice_gets_both_gradients(executor):
    assert_as_eager(lambda x: (x.sin(),) * 2, lambda: (leaf(4),))


def test_a_custom_function_keeps_its_backward_and_its_missing_gradients(executor):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, factor):
            ctx.factor = factor
            return x.round() + y

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None, None

    assert_as_eager(
        lambda *args: Scale.apply(*args).cos(), *(lambda f=f: (leaf(4), leaf(4), f) for f in (2.0, 3.0, 0.5))
    )


def test_python_numbers_that_change_stop_recompiling(executor):
    makers = [lambda n=n: (leaf(4), 0.1 * n, n - 4) for n in range(2, 12)]
    assert assert_as_eager(lambda x, rate, shift: x * (1 - rate) + shift, *makers).compilations == 2


def test_a_scalar_on_the_host_joins_tensors_on_any_device(executor):
    assert_as_eager(lambda x, factor: x * factor, lambda: (leaf(4), torch.tensor(1.5)))


def test_any_layout_of_an_argument_or_a_gradient_is_read_right(executor):
    layouts = [lambda: data(5, 4).t(), lambda: data(21)[1:].view(4, 5), lambda: data(5).expand(4, 5)]
    assert_as_eager(lambda x: x.exp().sum(0), *(lambda make=make: (make().requires_grad_(),) for make in layouts))
    x = leaf(4, 5)
    distfuse.jit(torch.sin, strict=True)(x).t().sum(0)[1].backward()
    torch.testing.assert_close(x.grad, x.detach().cos() * (torch.arange(4, device=DEVICE) == 1)[:, None])


def test_a_gradient_is_expected_in_the_layout_of_its_output():
    compiled = distfuse.jit(lambda x: x.sin() * 2, strict=True)
    assert compiled(leaf(2, 5, 3, 4).transpose(1, 2)).stride() == (60, 4, 12, 1)
    assert "strides=(60, 4, 12, 1), role='tangent'" in distfuse.explain(compiled).graphs[0].stages["backward"]


def test_autocast_is_followed_and_guarded(executor):
    compiled, x, w = distfuse.jit(F.linear, strict=True), leaf(3, 4), leaf(5, 4)
    for dtype in (torch.bfloat16, None, torch.float16):
        with torch.autocast(DEVICE, dtype, enabled=dtype is not None):
            torch.testing.assert_close(compiled(x, w), F.linear(x, w))


def test_a_checkpoint_inside_is_recomputed_rather_than_saved(executor):
    def chain(x, w):
        return ((x @ w).tanh() @ w).tanh() @ w

    def saved_by(function):
        compiled, sizes = distfuse.jit(function, strict=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.shape) or x, lambda x: x):
            compiled(leaf(64, 8), leaf(8, 8))
        return sizes.count((64, 8))

    def checkpointed(x, w):
        return checkpoint(chain, x, w, use_reentrant=False)

    assert (saved_by(chain), saved_by(checkpointed)) == (3, 1)
    assert_as_eager(checkpointed, lambda: (leaf(64, 8), leaf(8, 8, scale=0.3)))


def test_backward_runs_twice_only_on_a_retained_graph():
    x = leaf(4)
    y = distfuse.jit(lambda x: x.sin().exp().sum(), strict=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True), torch.autograd.grad(y, x))
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()


def test_a_second_derivative_is_refused_by_name():
    x = leaf(4)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(distfuse.jit(torch.sin)(x).sum(), x, create_graph=True)


def test_a_batch_of_gradients_is_refused_by_name():
    x = leaf(4)
    with pytest.raises(RuntimeError, match="one by one"):
        torch.autograd.grad(distfuse.jit(lambda x: x.sin())(x), x, data(2, 4), is_grads_batched=True)


def test_a_graph_break_is_listed_and_both_sides_compile(executor):
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > -99 else y

    explanation = assert_as_eager(function, lambda: (leaf(4),))
    assert explanation.compilations == 2 and "y.sum() > -99" in explanation.graph_breaks[0]


def test_the_programs_own_mistake_gives_torchs_own_error():
    with pytest.raises(RuntimeError, match="must match the size"), warnings.catch_warnings(action="ignore"):
        distfuse.jit(lambda a, b: a + b)(data(3), data(4))


@pytest.fixture
def broken_scheduler(monkeypatch):
    monkeypatch.setattr("distfuse.compile.pipeline.schedule", lambda *_: 1 / 0)


def test_a_failure_runs_eagerly_with_one_warning(broken_scheduler):
    compiled = distfuse.jit(lambda x: x * 0.123)
    with pytest.warns(distfuse.FallbackWarning, match="stage 'scheduled'") as caught:
        for x in (data(3), data(4), data(3, dtype=torch.float64)):
            assert torch.equal(compiled(x), x * 0.123)
    assert len(caught) == 1 and "runs eagerly" in str(distfuse.explain(compiled).fallbacks[0])


def test_a_failure_raises_when_strict(broken_scheduler):
    with pytest.raises(distfuse.CompileError, match="stage 'scheduled'"):
        distfuse.jit(lambda x: x * 0.321, strict=True)(data(3))


def test_a_frame_that_dynamo_skips_is_a_fallback():
    def function(x):
        for _ in range(2):
            x = x + 1 if x.sum() > 0 else x - 1
        return x

    with pytest.raises(distfuse.CompileError, match="Dynamo could not capture"):
        distfuse.jit(function, strict=True)(data(3))


def test_each_function_has_a_limit_of_its_own_and_says_when_it_is_reached(monkeypatch):
    monkeypatch.setattr(region, "MOST_GRAPHS", 10)

    def function(x, name):
        return x + len(name)

    for _ in range(2):
        compiled = distfuse.jit(function, strict=True)
        for length in range(10):
            compiled(data(2), "x" * length)
        with pytest.raises(distfuse.CompileError, match="already has 10 graphs"):
            compiled(data(2), "another")
        assert compiled(torch.zeros(2, device=DEVICE), "xxx").tolist() == [3, 3]


def test_explain_shows_ops_lines_stages_and_the_reason_for_a_recompile(kernels):
    @distfuse.jit
    def function(x):
        return x.exp().sum(1)

    function(leaf(3, 8))
    function(leaf(4, 8))
    explanation = distfuse.explain(function)
    assert all(word in str(explanation) for word in ("exp, sum", "return x.exp().sum(1)", "size mismatch at index 0"))
    assert (
        "= exp(v0)" in explanation.graphs[0].stages["lowered"]
        and "def run(" in explanation.graphs[0].stages["backward launcher"]
    )
    assert "tl.sum(" in explanation.fusions[0].source


def test_torch_compile_finds_the_backend_by_name(executor):
    compiled, x = torch.compile(lambda x: x.cos() * 3, backend="distfuse"), leaf(5)
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], -3 * x.detach().sin())
    assert any("cos" in fusion.ops for fusion in distfuse.explain(compiled).fusions)


def test_misuse_is_named(monkeypatch):
    with pytest.raises(TypeError, match="function or an instance"):
        distfuse.jit(torch.nn.Linear)
    with pytest.raises(TypeError, match="not compiled"):
        distfuse.explain(torch.nn.Linear(2, 2))
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "fast")
    with pytest.raises(ValueError, match="set it to one of"):
        distfuse.jit(torch.sin)(data(2))


def test_a_checkpoint_recomputes_with_the_graph_that_its_forward_ran():
    def function(x, w):
        return (x @ w).sin() if len(x) < 12 else x @ w

    def gradient(function):
        inputs = [torch.linspace(0, 1, 4 * n, device=w.device).view(n, 4) for n in (9, 10, 13, 9)]
        return torch.autograd.grad(sum(checkpoint(function, x, w, use_reentrant=False).sum() for x in inputs), w)

    w, compiled = leaf(4, 4), distfuse.jit(function, strict=True)
    with mock.patch.object(CompiledGraph, "run_forward", autospec=True, side_effect=CompiledGraph.run_forward) as run:
        torch.testing.assert_close(gradient(compiled), gradient(function))
    graphs = [call.args[0] for call in run.call_args_list]
    assert graphs[:4] == graphs[:3:-1]


def test_a_varying_float_may_be_used_first_inside_a_checkpoint_and_then_outside():
    def function(x, scale):
        inner = checkpoint(lambda y: (y * scale).sin(), x, use_reentrant=False)
        return checkpoint(lambda y: y.cos() + scale, inner * scale, use_reentrant=False)

    assert_as_eager(function, *(lambda scale=scale: (leaf(3), scale) for scale in (0.5, 0.7, 0.9)))


def test_a_call_that_returns_a_view_leaves_its_tensors_in_no_cycle(no_collector):
    compiled = distfuse.jit(lambda x: (x.sin(), x[1:]), strict=True)
    for _ in range(2):
        result = weakref.ref(compiled(leaf(3))[0])
        assert result() is None
