"""A bound step, whose blocks skip their own guards, computes what it would have computed with them."""

import collections
import copy
import types

import pytest
import torch
from torch import nn

import distfuse
from distfuse.capture import binding, guard
from distfuse.internals import python_api
from tests.replaying import allow_replays
from tests.support import DEVICE, WATCHERS_MISS_WRITES, data

GAIN = 1


class Scales(nn.ModuleList):
    def __init__(self):
        super().__init__()
        self.factors = [1]

    def forward(self, x):
        return x * self.factors[0]


class Block(nn.Module):
    def __init__(self, context, default):
        super().__init__()
        self.layer, self.scales, self.context, self.default = nn.Linear(8, 8), Scales(), context, default

    def forward(self, x, shift):
        return self.scales((self.layer(x) + shift).tanh()) * (2 if self.context.doubled else 1) * GAIN


class Norm(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True).sqrt()


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.context, self.default = types.SimpleNamespace(doubled=False), data(8)
        self.blocks = nn.ModuleList(Block(self.context, self.default) for _ in range(3))
        self.norm = Norm()

    def forward(self, x, shift=None, doubled=None):
        for number, block in enumerate(self.blocks):
            if doubled is not None:
                self.context.doubled = number == doubled
            x = block(x, self.default if shift is None else shift)
        return self.norm(x)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def swap_blocks(model, _patch):
    model.blocks[0], model.blocks[2] = model.blocks[2], model.blocks[0]


CHANGES = {
    "a global": lambda _, patch: patch.setitem(globals(), "GAIN", 3),
    "a shared object": lambda model, _: setattr(model.context, "doubled", True),
    "one block's object": lambda model, _: setattr(model.blocks[1], "context", types.SimpleNamespace(doubled=True)),
    "a list": lambda model, _: model.blocks[1].scales.factors.insert(0, 5),
    "a class": lambda model, _: setattr(model.blocks[1].layer, "__class__", Doubled),
    "a parameter": lambda model, _: setattr(model.blocks[1].layer, "bias", nn.Parameter(model.default + 1)),
    "a parameter's data": lambda model, _: setattr(model.blocks[1].layer.bias, "data", model.default + 1),
    "a frozen weight": lambda model, _: model.blocks[1].layer.weight.requires_grad_(False),
    "a hook in a block": lambda model, _: model.blocks[1].layer.register_forward_hook(lambda _m, _x, y: y / 2),
    "a hook on a block": lambda model, _: model.blocks[1].register_forward_hook(lambda _m, _x, y: y / 2),
    "the forward of a block's class": lambda _, patch: patch.setattr(Block, "forward", lambda b, x, _: b.layer(x)),
    "the forward of a class inside": lambda _, patch: patch.setattr(Scales, "forward", lambda _, x: x / 2),
    "the forward of a class beside": lambda _, patch: patch.setattr(Norm, "forward", lambda _, x: x / 2),
    "the order of the blocks": swap_blocks,
}


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    eager = Stack().to(DEVICE)
    return distfuse.jit(copy.deepcopy(eager), strict=True), eager


@pytest.fixture
def models(pair, monkeypatch):
    """The compiled one replays, and starts before its guard is asked."""
    replays, models = allow_replays(monkeypatch), copy.deepcopy(pair)
    for _ in range(3 + binding.RUNS_BEFORE_TRUST):
        outcome(models[0])
    assert replays
    return models


def outcome(model, *args, **kwargs):
    model.zero_grad()
    result = model(torch.linspace(-1, 1, 32, device=DEVICE).view(4, 8), *args, **kwargs)
    result.square().sum().backward()
    return result, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.long(but=["a global", "a list", "a class", "a parameter's data", "a hook in a block", "the forward*"])
def test_what_changes_between_steps_is_seen(change, models, monkeypatch):
    before = outcome(models[1])
    for model in models:
        CHANGES[change](model, monkeypatch)
    want = outcome(models[1])
    with pytest.raises((AssertionError, TypeError)):
        torch.testing.assert_close(before, want)
    for _ in range(4):
        torch.testing.assert_close(outcome(models[0]), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("arguments", [{"doubled": 1}, {"shift": data(8)}], ids=["state between blocks", "a default"])
def test_what_differs_in_a_call_is_seen(arguments, models):
    for _ in range(4):
        torch.testing.assert_close(*(outcome(model, **arguments) for model in models), rtol=1e-4, atol=1e-4)


def test_a_guard_holds_again_once_an_attribute_is_back_and_then_follows_the_new_list():
    block = Block(None, None)
    watching = guard.ModuleGuard([block])
    block.scales.factors = [2]
    assert not watching.holds()
    block.scales.factors = [1]
    assert watching.holds()
    block.scales.factors.append(3)
    assert not watching.holds()


def test_on_a_python_that_reports_no_writes_all_is_compared(monkeypatch):
    for name in ("_ByWatcher", "_ByVersion"):
        monkeypatch.setattr(python_api, name, lambda _: list)
    monkeypatch.setattr(python_api, "_kind_of_watch", python_api._kind_of_watch.__wrapped__)
    block = Block(None, None)
    watching = guard.ModuleGuard([block])
    assert watching.holds()
    block.default = 1
    assert not watching.holds()


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.Counter])
@pytest.mark.skipif(WATCHERS_MISS_WRITES, reason="every dictionary counts as written to")
def test_each_way_of_writing_to_a_dictionary_is_seen_by_each_watch(kind):
    for write in (lambda x: x.update({"a": 1}), lambda x: x.setdefault("a"), lambda x: x.__setitem__("b", 1)):
        for watched in (kind(), kind(b=0)):
            written, dropped = (python_api.watch([{"c": 0}, watched]) for _ in range(2))
            del dropped
            assert not written()
            write(watched)
            assert set(written()) == {1}


@pytest.mark.parametrize("block", [0, 2])
def test_a_parameter_may_change_its_shape_between_steps(block):
    eager, x, gradients = Stack().to(DEVICE), data(4, 8), []
    for model in (distfuse.jit(copy.deepcopy(eager), strict=True), eager):
        bias = model.blocks[block].layer.bias
        for _ in range(3):
            model(x).sum().backward()
        bias.data, bias.grad = bias.data[:1], None
        model(x).sum().backward()
        gradients.append(bias.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["scale", "__class__", "__dict__"])
def test_the_guard_sees_into_an_object_that_holds_a_tensor(name):
    class Held:
        def __init__(self):
            self.scale = torch.ones(1)

    layers = [nn.Identity() for _ in range(2)]
    for layer in layers:
        layer.held = Held()
    watching = guard.ModuleGuard(layers)
    assert watching.holds() and len(set(watching.opaque)) == 1
    new = {"scale": torch.zeros(1), "__class__": type("Other", (Held,), {}), "__dict__": vars(Held())}
    setattr(layers[0].held, name, new[name])
    assert not watching.holds()
