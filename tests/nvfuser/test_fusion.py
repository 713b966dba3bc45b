"""Defining, calling, caching and printing."""

import copy
import gc
import re
import runpy
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse import DataType, FusionDefinition, ParallelType
from distfuse.nvfuser import variants


class Scaled(FusionDefinition):
    def __init__(self, factor=2.0, shape=(-1, -1)):
        self.factor, self.shape = factor, shape

    def definition(self):
        x, row = self.define_tensor(self.shape), self.define_tensor([-1])
        self.add_output(x * self.factor + row)


@pytest.fixture
def compilations(monkeypatch):
    variants.compiled_for.cache_clear()
    made, compile_graph = [], variants.compile_graph
    monkeypatch.setattr(variants, "compile_graph", lambda *args: made.append(1) or compile_graph(*args))
    return made


def test_new_objects_and_new_sizes_compile_nothing(device, compilations):
    for rows, columns in [(5, 5), (3, 8), (200, 2), (5, 5)]:
        x, row = torch.randn(rows, columns, device=device), torch.randn(columns, device=device)
        torch.testing.assert_close(Scaled().execute([x, row]), [2 * x + row])
    assert len(compilations) == distfuse.explain(Scaled()).compilations == 1


def test_every_layout_and_special_size_is_right(device):
    fd, base = Scaled(), torch.randn(12, 12, device=device)
    for x in (base, base.T, base[1:, 1:7], base[::2, ::3], base[:1], base[:, :1], base[:0], base[0].expand(4, 12)):
        for row in (base[2, : x.shape[1]], base[: x.shape[1], 3], base[5, 5:6]):
            torch.testing.assert_close(fd.execute([x, row]), [2 * x + row])


def test_constants_that_python_calls_equal_are_different_definitions(define):
    x = torch.ones(2, dtype=torch.bool)
    for number in (True, 1, 1.0, 0.0, -0.0):
        (got,) = define(lambda _, x, number=number: x * number, [x]).execute([x])
        assert got.dtype == (x * number).dtype and torch.equal(got.signbit(), (x * number).signbit())


def test_scalars_change_without_compiling(device, define, compilations):
    x, host = torch.randn(4, 6, device=device), torch.tensor(1.5)
    fd = define(lambda ops, x, host, a, n: x * host * ops.rsqrt(a) + n, [x, host, 1.0, 1])
    for a, n in [(4.0, 0), (0.25, 1), (9.0, -7)]:
        torch.testing.assert_close(fd.execute([x, host + n, a, n]), [x * (1.5 + n) / a**0.5 + n])
    assert len(compilations) == 1


def test_vectors_come_as_lists_or_flat(device):
    with FusionDefinition() as fd:
        x, shape = fd.define_tensor(sizes=[2, 12], strides=[12, 1]), fd.define_vector(2)
        fd.add_output(fd.ops.sum(fd.ops.reshape(x, fd.define_vector([x.size(0), *shape])), [1]))
    x = torch.randn(2, 12, device=device)
    for sizes in ([[3, 4]], [(6, 2)], [2, -1], [1, 12]):
        torch.testing.assert_close(fd.execute([x, *sizes]), [x.view(2, *torch.tensor(sizes).view(-1).tolist()).sum(1)])


@pytest.mark.long
def test_definitions_leak_nothing():
    inputs = [torch.randn(2, 3), torch.randn(3)]
    fd = Scaled()
    fd.execute(inputs)
    dead = weakref.ref(fd)
    del fd
    tracemalloc.start()
    for _ in range(10_000):
        Scaled().execute(inputs) if _ % 20 == 0 else Scaled()._compiled()
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert dead() is None and held < 100_000


def test_outputs_written_to_inputs_see_the_old_values(device):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        total = a + b
        fd.add_output(total, alias_input=a)
        fd.add_output(a, b)
        fd.add_output(total)
        fd.add_output(fd.ops.permute(a, [1, 0]))
    a, b = torch.randn(3, 8, device=device)[:, ::2], torch.randn(3, 4, device=device)
    old_a, old_b = a.clone(), b.clone()
    total, turned = fd.validate([a, b])
    torch.testing.assert_close([a, b, turned], [old_a + old_b, old_a, old_a.T])
    assert total.data_ptr() == a.data_ptr()


def test_views_of_inputs_are_not_copied_and_stride_orders_hold(device):
    with FusionDefinition() as fd:
        x = fd.define_tensor([2, 3, 4], contiguity=True)
        fd.add_output(fd.ops.reshape(x, [2, 12]))
        fd.add_output(x + 1, stride_order=[1, 2, 0])
        fd.add_output(fd.ops.stride_order(fd.ops.broadcast(x, [False, True, False, False]), [0, 1, 2, 3]))
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    outputs = fd.execute([x])
    torch.testing.assert_close(outputs, [x.view(2, 12), x + 1, x[:, None]])
    assert outputs[0].data_ptr() == x.data_ptr() and not any(y.requires_grad for y in outputs)
    assert [y.stride() for y in outputs[1:]] == [(4, 8, 1), (1, 2, 2, 6)]


def test_a_layout_is_described_in_memory_order():
    x = torch.empty(4, 1, 6, 10)[..., ::2].permute(2, 1, 0, 3)
    assert distfuse.compute_tensor_descriptor(x.shape, x.stride()) == ([None, True, True, False], [1, 3, 2, 0])
    assert distfuse.compute_contiguity([2, 3, 4], [8, 0, 1]) == [False, None, True]


X, ROW = torch.ones(2, 3), torch.ones(3)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([X], "takes 2 inputs .* got 1"),
        ([X, X], r"input 1 .* rank 1, but has the rank 2"),
        ([X.double(), ROW], "input 0 .* torch.float32 .* torch.float64"),
        ([X[:1], ROW], "input 0 .* size 2 at dimension 0 .* has 1"),
        ([X, 1.0], "input 1 .* tensor .* float"),
        ([X, ROW.to("meta")], "input 1 .* meta"),
        ([X.to_sparse(), ROW], "input 0 .* dense"),
        ([X, torch.ones(4)], r"\[2, 3\] and \[4\] must be equal, but are 3 and 4, in `tv3 = fd.ops.add"),
    ],
)
def test_wrong_inputs_are_named_even_after_a_good_call(inputs, message):
    fd = Scaled(shape=(2, -1))
    fd.execute([X, ROW])
    with pytest.raises(ValueError, match=message):
        fd.execute(inputs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a second kind of device")
def test_an_input_on_another_device_is_named():
    Scaled().execute([X.cuda(), ROW.cuda()], device=0)
    with pytest.raises(ValueError, match=r"input 1 .* cuda:0.* cpu"):
        Scaled().execute([X.cuda(), ROW])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda ops, x: ops.add(x, X), TypeError, "arg2 must be .* not <class 'torch.Tensor'>"),
        (lambda ops, x: ops.add(x, Scaled().fusion.inputs()[0]), ValueError, "arg2: .* another FusionDefinition"),
        (lambda ops, x: ops.sum(x, dimz=[0]), TypeError, "got dimz"),
        (lambda ops, x: ops.sum(x, [2]), ValueError, r"dims must lie in \[-2, 2\).* is 2"),
        (lambda ops, x: ops.permute(x, [0, 0]), ValueError, "permutation"),
        (lambda ops, x: ops.bitwise_and(x, x), ValueError, "integers or bools, not DataType.Float"),
        (lambda ops, x: ops.matmul(x, x), ValueError, "inner sizes .* 3 and 2"),
        (lambda ops, x: ops.reshape(x, [4, 2]), ValueError, "6 and 8"),
        (lambda ops, x: ops.reshape(x, [4, -1]), ValueError, "6 is no multiple of 4"),
        (lambda ops, x: ops.squeeze(x, [0]), ValueError, "must be 1, but is 2"),
        (lambda ops, x: ops.select(x, 2, 0), ValueError, r"\[-2, 2\), but is 2"),
        (lambda ops, x: ops.topk(x, 4), ValueError, "at most 3, but is 4"),
        (lambda ops, x: ops.broadcast_in_dim(x, [2, 5], [0, 1]), ValueError, "3 and 5"),
        (lambda ops, x: ops.sub(x > 0, x < 0), ValueError, "sub: the operands must not all be bools: cast"),
        (lambda ops, x: ops.floor(x * 1j), ValueError, "floor: the operands must be real"),
        (lambda ops, x: ops.topk(x * 1j, 1), ValueError, "topk: complex numbers have no order"),
        (lambda ops, x: x + 2**70, TypeError, "arg2 must be a float, or an integer that fits in 64 bits"),
        (lambda ops, x: ops.reshape(x, [float("inf")]), ValueError, "must be an integer, but one is inf"),
        (lambda ops, x: ops.cast(x, torch.uint16), TypeError, "dtype must be a DataType, not torch.uint16"),
        (lambda ops, x: ops.sum(x, [0], DataType.Float), TypeError, "keepdim must be a bool, not DataType.Float"),
        (lambda ops, x: x * min(x.size(0), 100), TypeError, "known only when the fusion runs"),
        (lambda ops, x: (x > 0) and (x < 1), TypeError, "known only when the fusion runs"),
        (lambda ops, x: ops.scaled_mm(x, x), NotImplementedError, "leaves out the narrow-precision"),
        (lambda ops, x: x.axis(0).parallelize(ParallelType.block_x), NotImplementedError, "hand scheduling"),
    ],
)
def test_ops_refuse_what_does_not_fit(define, compilations, build, error, message):
    with pytest.raises(error, match=message):
        define(build, [X]).execute([X])
    assert not compilations


def test_a_finished_definition_takes_no_more_ops(define):
    fd = define(lambda _, x: -x, [X])
    with pytest.raises(RuntimeError, match="inside `with"):
        fd.ops.neg(fd.fusion.inputs()[0])


def test_a_copy_of_a_definition_runs():
    fd = Scaled()
    torch.testing.assert_close(fd.execute([X, ROW]), copy.deepcopy(fd).execute([X, ROW]))


def test_repro_scripts_run_alone(define, tmp_path, capsys):
    inputs = [torch.randn(6, 4).T, torch.randint(4, (100,)), float("-inf")]
    fd = define(lambda ops, x, ids, low: ops.maximum(ops.index_select(x, ids, 0), low) + float("inf"), inputs)
    (want,) = fd.execute(inputs, print_repro=True)
    for text in (capsys.readouterr().out, fd.repro_script_for(inputs), fd.last_repro_script()):
        (tmp_path / "repro.py").write_text(text)
        scope = runpy.run_path(str(tmp_path / "repro.py"))
        assert scope["inputs"][0].stride() == (1, 4) and torch.equal(scope["outputs"][0], want)


def test_a_compiler_failure_gives_the_script(monkeypatch):
    monkeypatch.setattr("distfuse.compile.pipeline.schedule", None)
    monkeypatch.setattr("distfuse.compile.pipeline.cached", lambda _, make, **__: (make(), False))
    fd = Scaled(factor=123.0)
    with pytest.raises(distfuse.CompileError, match="scheduled") as caught:
        fd.execute([X, ROW])
    assert fd.repro_script_for([X, ROW]) in str(caught.value)


def test_validate_compares_with_references_or_an_unfused_run(define, device, monkeypatch):
    def build(ops, x, weight, ids, eps):
        y = ops.linear(ops.cast(ops.pad(x, [1, 1]) * ops.rand_like(ops.pad(x, [2, 0])), DataType.BFloat16), weight)
        return [ops.index_select(y, ids, 0), ops.var(y, [1]) + eps, ops.cumsum(x, 0) + ops.iota(x.size(1))]

    inputs = [torch.randn(5, 6), torch.randn(7, 8).bfloat16(), torch.tensor([4, 1])]
    inputs = [*(x.to(device) for x in inputs), 0.5]
    assert len(define(build, inputs).validate(inputs)) == 3
    x, row = X.to(device), ROW.to(device)
    Scaled().validate([x, row], [3 * x])
    with pytest.raises(AssertionError, match="output 0"):
        Scaled().validate([x, row], [3.01 * x])
    monkeypatch.setattr(FusionDefinition, "execute", lambda *_: [x])
    with pytest.raises(AssertionError, match="output 0"):
        Scaled().validate([x, row])


def test_profile_and_debug_output_name_the_kernel(device):
    fd, inputs = Scaled(), [X.to(device), ROW.to(device)]
    torch.testing.assert_close(fd.execute(inputs, profile=True, capture_debug_output=True), [3 * inputs[0]])
    (kernel,) = fd.profile().kernel_profiles
    assert 0 < kernel.time_ms <= fd.profile().time_ms
    assert f"def {kernel.name}(" in fd.cuda_code_for(inputs) in fd.debug_output()
    assert fd.scheduled_fusion_ir_for(inputs) == fd.last_scheduled_fusion_ir() in fd.debug_output()
    assert "fd.ops.mul" in fd.fusion_ir()


def test_a_profile_lists_library_calls_too(define):
    fd = define(lambda ops, x: ops.linear(x, x) + 1, [X])
    fd.execute([X], profile=True)
    assert [kernel.name for kernel in fd.profile().kernel_profiles] == ["matmul", "fused_add"]


def test_an_argument_of_the_wrong_kind_is_named():
    with FusionDefinition() as fd:
        with pytest.raises(TypeError, match=r"shape: arg must be a tensor of this fusion, not .*torch.Tensor"):
            fd.ops.shape(X)
        with pytest.raises(TypeError, match="at: arg must be a vector"):
            fd.ops.at(fd.define_tensor([3]), 0)
        with pytest.raises(TypeError, match="contiguity must be a bool or a list of them, not None"):
            fd.define_tensor([3], None)
        with pytest.raises(TypeError, match=r"define_tensor: missing .* 'strides'. It takes \(shape, "):
            fd.define_tensor(sizes=[3])
        with pytest.raises(ValueError, match=r"nan is no DataType\.Int"):
            fd.define_scalar(float("nan"), DataType.Int)
    with pytest.raises(TypeError, match="a list with a tensor for each output"):
        Scaled().validate([X, ROW], 3 * X)
    with pytest.raises(TypeError, match="an input that is no tensor must be a number, not None"):
        Scaled().execute([X, None], print_repro=True)


def test_the_tutorial_runs(device):
    page = (Path(__file__).parents[2] / "docs/fusion-definition.md").read_text().partition("## Many ranks")[0]
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)).replace('"cuda"', repr(device.type)), scope)
    x, weight = (scope[name].detach().requires_grad_() for name in ("x", "weight"))
    want = F.rms_norm(x, [x.shape[1]], weight, 1e-6)
    want.square().sum().backward()
    torch.testing.assert_close(
        [scope["y"], scope["x"].grad, scope["weight"].grad], [want, x.grad, weight.grad], atol=1e-3, rtol=1e-4
    )
    assert len(distfuse.explain(scope["forward"]).graphs[-1].fusions) == 1
