"""Hooks on a compiled model's modules and tensors see and change what they would in eager PyTorch."""

import copy

import pytest
import torch
from torch import nn

import distfuse
from tests.support import DEVICE, data, gradients_of


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8, device=DEVICE) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.gate(x).tanh() * self.up(x))


def blocks(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(Block(), Block(), Block())


def doubled(gradient, seen):
    seen.append(gradient.clone())
    return gradient * 2


def on_the_output(seen):
    def hook(_module, _inputs, output):
        output.register_hook(lambda gradient: doubled(gradient, seen))

    return hook


HOOKS = {
    "weight": lambda block, seen: block.gate.weight.register_hook(lambda gradient: doubled(gradient, seen)),
    "accumulated": lambda block, seen: block.up.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.clone())
    ),
    "block's backward": lambda block, seen: block.register_full_backward_hook(
        lambda _, inputs, _outputs: (doubled(inputs[0], seen),)
    ),
    "layer's backward": lambda block, seen: block.gate.register_full_backward_hook(
        lambda _, inputs, _outputs: (doubled(inputs[0], seen),)
    ),
    "before layer's backward": lambda block, seen: block.gate.register_full_backward_pre_hook(
        lambda _, outputs: (doubled(outputs[0], seen),)
    ),
    "activation": lambda block, seen: block.gate.register_forward_hook(lambda *args: seen.append(args[2].detach())),
    "activation's gradient": lambda block, seen: block.gate.register_forward_hook(on_the_output(seen)),
}


@pytest.fixture(scope="module")
def compiled():
    return distfuse.jit(blocks(), strict=True)


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_comes_after_some_steps_runs_until_it_is_removed(compiled, kind):
    x = data(4, 8)

    def history(model):
        seen, steps = [], []

        def step():
            seen.clear()
            model.zero_grad()
            model(x).sum().backward()
            steps.append([gradients_of(model), *seen])

        step()
        with HOOKS[kind](model[1], seen):
            step()
            step()
        step()
        return steps

    got = history(copy.deepcopy(compiled))
    assert list(map(len, got)) == [1, 2, 2, 1]
    torch.testing.assert_close(got, history(blocks()))


def test_two_compiled_models_of_one_class_train_in_one_graph_with_two_backward_passes():
    def gradients(first, second):
        found = []
        for seed in range(5):
            torch.manual_seed(seed)
            x = data(4, 8)
            difference = second(first(x)) - first(second(x))
            difference.square().mean().backward(retain_graph=True)
            difference.mean().backward()
            found += [gradients_of(first), gradients_of(second)]
        return found

    got = gradients(*(distfuse.jit(blocks(seed), strict=True) for seed in (1, 2)))
    torch.testing.assert_close(got, gradients(blocks(1), blocks(2)), rtol=1e-4, atol=1e-4)
