"""The algebra of sizes and indices never changes a value."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from distfuse.compile.extents import dot, evaluate, is_nonnegative, symbol, variable, with_remainders
from distfuse.compile.indexing import unflatten
from distfuse.compile.tensors import dense_strides

S, T = symbol("s", 5), symbol("t", 7)
LEAVES = {"s": S, "t": T, "i": variable("i", S), "j": variable("j", 12), "d": symbol("d", 1, signed=True)}
DIVISORS = st.sampled_from([2, 3, 4, 12, "s", (operator.mul, "s", 4), (operator.add, "t", 1)])
TREES = st.recursive(
    st.sampled_from(list(LEAVES)) | st.integers(-9, 24),
    lambda trees: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), trees, trees)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), trees, DIVISORS)
    ),
    max_leaves=8,
)


def compute(tree, leaves):
    if isinstance(tree, tuple):
        return tree[0](compute(tree[1], leaves), compute(tree[2], leaves))
    return leaves.get(tree, tree)


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(TREES, st.integers(1, 9), st.integers(0, 9), st.integers(0, 99), st.integers(0, 11), st.integers(-9, 9))
def test_an_expression_keeps_its_value_and_its_proved_sign(tree, s, t, i, j, d):
    numbers = {"s": s, "t": t, "i": i % s, "j": j, "d": d}
    expression, expected = compute(tree, LEAVES), compute(tree, numbers)
    assert evaluate(expression, numbers) == evaluate(with_remainders(expression), numbers) == expected
    assert expected >= 0 or not is_nonnegative(expression)


def test_splitting_an_index_and_joining_it_cancels():
    shape = (S, T - 1, 8, 64)
    position = variable("x", S * (T - 1) * 512)
    assert dot(unflatten(position, shape), dense_strides(shape)) == position


def test_equal_sizes_have_one_form():
    assert (S + 1) * (T * 2) - 2 * T == T * S * 2 and (S * T * 6) // (2 * T) == 3 * S
