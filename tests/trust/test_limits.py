"""The size limit, and what a plan may be shared by."""

import pytest
import torch

import distfuse
from distfuse.capture.log import CompileLog
from distfuse.internals import dynamo_api
from tests.support import assert_as_eager, data


def test_a_plan_for_integers_that_are_never_negative_is_not_reused_for_others(kernels):
    def roll(x, shift):
        if shift >= 0:
            pass
        return x.roll(-shift) * 2

    explanation = assert_as_eager(roll, *(lambda shift=shift: (data(7), shift) for shift in (2, 3, -3)))
    assert explanation.compilations == 3 and not explanation.graphs[-1].cached


def test_the_branches_of_cond_are_called(kernels):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)) * 2

    compiled, x = distfuse.jit(function, strict=True), data(4).abs()
    torch.testing.assert_close([compiled(x), compiled(-x)], [x.sin() * 2, x.cos() * 2])


def chain(x, length):
    for _ in range(length):
        x = x.sin()
    return x


def test_a_capture_ends_at_the_limit_and_is_not_tried_again(monkeypatch):
    monkeypatch.setattr(dynamo_api, "MOST_CAPTURED_OPS", 20)
    with pytest.raises(distfuse.CompileError, match="more ops than the limit of 20: compile it in parts"):
        distfuse.jit(chain, strict=True)(data(3), 10**9)
    compiled, x = distfuse.jit(chain), data(3)
    with pytest.warns(distfuse.FallbackWarning, match="limit of 20"):
        assert torch.equal(compiled(x, 30), chain(x, 30))
    monkeypatch.setattr(dynamo_api, "_within_the_limit", None)
    assert torch.equal(compiled(x, 30), chain(x, 30)) and len(distfuse.explain(compiled).fallbacks) == 1
    assert distfuse.explain(compiled).compilations == 0


def nested(x, length):
    for _ in range(length // 100):
        x = chain(x, 100)
    return x


def zipped(x, length):
    for _, scale in zip(range(length), [2] * length):
        x = x * scale
    return x


def enumerated(x, length):
    for _, scale in enumerate([2] * length):
        x = x * scale
    return x


def listed(x, length):
    return torch.stack([x * n for n in range(length)])


def generated(x, length):
    return sum(x * n for n in range(length))


def counting_up(x, length):
    turn = 0
    while turn < length:
        x, turn = x.sin() if turn % 2 else x.cos(), turn + 1
    return x


def counting_down(x, length):
    while length:
        x, length = chain(x, 2), length - 2
    return x


def in_time(x, length):
    time = 0.0
    while True:
        x, time = x.sin(), time + 1 / length
        if time >= 1:
            return x


def collecting(x, length):
    states = [x]
    while 0 < len(states) <= length:
        states.append(states[-1].sin())
    return states[-1]


def draining(x, length):
    scales = [2] * length
    while scales:
        x = x * scales.pop()
    return x


def states_of(x, length):
    while length > 0:
        x, length = x.sin(), length - 1
        yield x


def yielded(x, length):
    for state in states_of(x, length):
        x = state
    return x


FOR_LOOPS = [chain, nested, zipped, enumerated, listed, generated]
WHILE_LOOPS = [counting_up, counting_down, in_time, collecting, draining, yielded]


@pytest.mark.parametrize("function", FOR_LOOPS + WHILE_LOOPS)
def test_a_loop_that_will_pass_the_limit_is_refused_long_before(function, monkeypatch):
    monkeypatch.setattr(dynamo_api, "MOST_CAPTURED_OPS", 1000)
    monkeypatch.setattr(dynamo_api, "_OPS_BETWEEN_FORECASTS", 50)
    sizes, create = [], torch.fx.Graph.create_node
    monkeypatch.setattr(torch.fx.Graph, "create_node", lambda *a, **k: sizes.append(len(a[0].nodes)) or create(*a, **k))
    with pytest.raises(distfuse.CompileError, match="more ops than the limit"):
        distfuse.jit(function, strict=True)(data(3), 2000)
    assert 0 < max(sizes) <= 300


def test_a_loop_that_ends_within_the_limit_is_compiled(monkeypatch):
    def breaking(x):
        for turn in range(10**6):
            if turn == 20:
                break
            x = x.sin()
        return chain(x, 25)

    monkeypatch.setattr(dynamo_api, "MOST_CAPTURED_OPS", 50)
    monkeypatch.setattr(dynamo_api, "_OPS_BETWEEN_FORECASTS", 4)
    assert_as_eager(breaking, lambda: (data(3),))
    assert_as_eager(lambda x: generated(x, 22), lambda: (data(3),))


def flagged(x, length):
    turn, done = 0, False
    while turn < 10**6 and not done:
        x, turn, done = x.sin(), turn + 1, turn == length
    return x


def leaving_sooner(x, length):
    turn = 0
    while turn < 10**6:
        x, turn = x.sin(), turn + 1
        if turn % 3 == 0 and turn > length:
            break
    return x


def doubling(x, length):
    size = 1
    while size < 2**length:
        x, size = x.sin(), 2 * size
    return x


def interrupted(x, length):
    turn, scales = 0, iter(range(length))
    try:
        while turn < 10**6:
            x, turn = x + next(scales), turn + 1
    except StopIteration:
        pass
    return x


def at_a_multiple(x, length):
    turn = 0
    while turn < 10**6:
        x, turn = x.sin(), turn + 1
        if turn % length == 0:
            break
    return x


def speeding_up(x, length):
    time, turn = 0.0, 0
    while time < 1:
        x, time, turn = x.sin(), time + (1e-5 if turn < length - 4 else 0.5), turn + 1
    return x


def caught_outside(x, length):
    def loop(turn=0):
        while turn < 10**6:
            states[0], turn = states[0] + next(scales), turn + 1

    states, scales = [x], iter(range(length))
    try:
        loop()
    except StopIteration:
        return states[0]


def partly_read(x, length):
    states = states_of(x, 10**6)
    return [next(states) for _ in range(length)][-1]


@pytest.mark.long(but=["flagged", "counting_up"])
@pytest.mark.parametrize(
    "function",
    [
        flagged,
        leaving_sooner,
        doubling,
        interrupted,
        at_a_multiple,
        speeding_up,
        caught_outside,
        partly_read,
        *WHILE_LOOPS,
    ],
)
def test_a_while_loop_that_ends_within_the_limit_is_compiled(function, monkeypatch):
    monkeypatch.setattr(dynamo_api, "MOST_CAPTURED_OPS", 50)
    monkeypatch.setattr(dynamo_api, "_OPS_BETWEEN_FORECASTS", 1)
    compiled, x = distfuse.jit(function, strict=True), data(3)
    torch.testing.assert_close(compiled(x, 44), function(x, 44))
    assert distfuse.explain(compiled).compilations == 1


def test_too_many_ops_from_torch_compile_are_refused_before_they_are_traced(monkeypatch):
    monkeypatch.setattr(dynamo_api, "MOST_CAPTURED_OPS", 20)
    monkeypatch.setattr("distfuse.capture.backend.TORCH_COMPILE_LOG", CompileLog())
    monkeypatch.setattr("distfuse.internals.tracing_api.trace_joint", None)
    with pytest.warns(distfuse.FallbackWarning, match="more ops than the limit of 20"):
        assert torch.equal(torch.compile(chain, backend="distfuse")(x := data(3), 30), chain(x, 30))
