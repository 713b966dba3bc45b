import pytest
import torch

import distfuse
from distfuse.capture.loops import as_one_call, loops_over_a_size, loops_over_an_argument, method_as_one_call
from tests.support import assert_as_eager, leaf


def scan(x, decay, start=None, scale=1.0):
    _, length, width = x.shape
    state, states = x.new_zeros(width) if start is None else start, []
    for n in range(length):
        state = decay * state + scale * x[:, n]
        states.append(state)
    return torch.stack(states, 2), None, state


def writes(x):
    for n in range(1, x.shape[1]):
        x[:, n] += x[:, n - 1]
    return x * 2


def draws(x):
    for _ in range(x.size(1)):
        x = x * torch.rand_like(x)
    return x


def pads(x):
    for _ in range(x.shape[1] // 2):
        x = torch.cat([x, x[:, :1]], 1)
    return x


def repeats(x, times):
    for _ in range(times):
        x = x.view(x.shape[0], -1).sin()
    return x


def test_only_a_loop_over_a_size_counts():
    assert [*map(loops_over_a_size, (scan, writes, draws, repeats))] == [True, True, True, False]


def test_a_loop_over_a_modules_own_layers_is_not_one_over_an_argument():
    assert loops_over_an_argument(Scanner.scan) and not loops_over_an_argument(torch.nn.Sequential.forward)


def test_a_loop_over_the_length_takes_one_graph_for_all_lengths():
    whole = as_one_call(scan, scan)

    def layer(x, decay):
        states, nothing, last = (whole if torch.compiler.is_compiling() else scan)(x.sin().mT, decay, scale=0.5)
        return states.cos(), nothing, last * 2

    makers = [lambda n=n: (leaf(2, 3, n), leaf(3, scale=0.3)) for n in (4, 5, 9, 40)]
    explained = assert_as_eager(layer, *makers, fallbacks=None)
    assert explained.compilations == 2
    assert {x.name.split(".")[1] for x in explained.fallbacks} == {"scan", "scan_backward"}


class Scanner(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.decay, self.scale = torch.nn.Parameter(leaf(3, scale=0.3)), scale

    def scan(self, x):
        state = x[:, 0]
        for n in range(1, x.shape[1]):
            state = self.decay * state + self.scale * x[:, n]
        return state

    def remember(self, x):
        self.last = x


def test_a_method_is_one_call_on_the_attributes_that_it_reads():
    whole, first, second = method_as_one_call(Scanner.scan), Scanner(2), Scanner(3)

    def layers(x):
        method = whole if torch.compiler.is_compiling() else Scanner.scan
        return method(first, x) + method(second, x)

    compiled = distfuse.jit(layers, strict=True)
    for x in (leaf(2, n, 3) for n in (4, 5, 9)):
        results = ((y, torch.autograd.grad(y.sum(), [x, first.decay, second.decay])) for y in (compiled(x), layers(x)))
        torch.testing.assert_close(*results)
    assert distfuse.explain(compiled).compilations == 2 and method_as_one_call(Scanner.remember) is None


@pytest.mark.parametrize("function", [writes, pads])
def test_a_loop_that_cannot_be_one_op_is_unrolled(function):
    whole = as_one_call(function, function)

    def layer(x):
        y = x * 2
        return (whole if torch.compiler.is_compiling() else function)(y), y

    assert_as_eager(layer, lambda: [leaf(2, 3)], lambda: [leaf(2, 4)], fallbacks=None)


def test_backward_never_draws_a_loops_random_numbers_again():
    whole = as_one_call(draws, draws)
    compiled = distfuse.jit(lambda x: whole(x), strict=True)
    for x in leaf(2, 2), leaf(2, 3):
        out = compiled(x)
        torch.testing.assert_close(torch.autograd.grad(out.sum(), x)[0] * x, out)
