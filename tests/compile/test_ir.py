"""Shape rules refuse what does not fit, and passes keep graphs whole."""

import pickle

import pytest
import torch

from distfuse.compile import ops, tensors
from distfuse.compile.errors import InvalidGraph
from distfuse.compile.ir import Graph, TensorType, Value
from distfuse.compile.passes.simplify import simplify
from distfuse.compile.pipeline import compile_graph
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.target import Target


def given(*shape, dtype=torch.float32):
    return ops.input_(TensorType(shape, dtype), tensors.dense_strides(shape))


@pytest.mark.parametrize(
    "build",
    [
        lambda: ops.pointwise("add", given(2, 3), given(1, 3)),
        lambda: ops.pointwise("add", given(3), given(3, dtype=torch.int64)),
        lambda: ops.matmul(given(2, 3), given(4, 2)),
        lambda: ops.reshape(given(2, 3), shape=(5,)),
        lambda: ops.slice_(given(4), dim=0, start=2, size=3),
        lambda: ops.cat(given(2, 3), given(2, 4), dim=0),
        lambda: ops.reduce(given(4, dtype=torch.bfloat16), how="sum", dims=[0]),
    ],
)
def test_operands_that_do_not_fit_are_refused(build):
    with pytest.raises(InvalidGraph):
        build()


def test_the_check_finds_a_wrong_type_and_a_value_from_elsewhere():
    x, stranger = given(3), given(3)
    with pytest.raises(InvalidGraph, match="should have the type"):
        ops.check(Graph.of([x], [Value("exp", (x,), {}, (TensorType((4,), torch.float32),))]))
    with pytest.raises(InvalidGraph, match="outside its graph"):
        ops.check(Graph.of([x], [tensors.add(x, stranger)]))


def test_a_product_over_one_element_keeps_its_rank():
    a, b = given(1, 1, 1), given(1, 1, 5)
    assert simplify(Graph.of([a, b], [ops.matmul(a, b)])).outputs[0].shape == (1, 1, 5)


@pytest.mark.parametrize(
    ("through", "removed"), [(torch.float32, True), (torch.float16, False), (torch.int32, False)], ids=str
)
def test_a_round_trip_is_dropped_only_through_a_wider_float(through, removed):
    x = given(3, dtype=torch.bfloat16)
    graph = simplify(Graph.of([x], [tensors.to(tensors.to(x, through), x.dtype)]))
    assert (graph.outputs[0] is x) == removed


@pytest.mark.long
def test_a_chain_of_three_thousand_ops_compiles_pickles_and_runs():
    x = y = given(4)
    for step in range(1500):
        y = tensors.apply("sin", tensors.add(y, step % 3))
    program, _ = compile_graph(Graph.of([x], [ops.store(y, strides=(1,))]), Target("interpreter"))
    expected = start = torch.randn(4)
    for step in range(1500):
        expected = (expected + step % 3).sin()
    plan = pickle.loads(pickle.dumps(program)).forward
    torch.testing.assert_close(Executable(plan, torch.device("cpu")).run([start], [])[0], expected)
