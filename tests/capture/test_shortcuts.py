"""A block that skips its guards computes what it would have computed with them."""

import collections
import copy
import types

import pytest
import torch
from torch import nn

import distfuse
from distfuse.internals import python_api
from tests.support import DEVICE, data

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


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.context, self.default = types.SimpleNamespace(doubled=False), data(8)
        self.blocks = nn.ModuleList(Block(self.context, self.default) for _ in range(3))

    def forward(self, x, shift=None, doubled=None):
        for number, block in enumerate(self.blocks):
            self.context.doubled = number == doubled
            x = block(x, self.default if shift is None else shift)
        return x


def double_one_block(model, x, _patch):
    return model(x, doubled=1)


def replace_the_default(model, x, _patch):
    return model(x, x[0].clone())


def change_a_global_and_go_on(model, x, patch):
    x = model(x)
    patch.setitem(globals(), "GAIN", 3)
    return model(x)


def change_a_list_in_a_container(model, x, _patch):
    model.blocks[2].scales.factors[0] = 5
    return model(x)


@pytest.mark.parametrize(
    "use", [double_one_block, replace_the_default, change_a_global_and_go_on, change_a_list_in_a_container]
)
@torch.no_grad()
def test_what_differs_from_the_earlier_calls_is_seen(use):
    eager, x, results = Stack().to(DEVICE), data(4, 8), []
    for model in (distfuse.jit(copy.deepcopy(eager), strict=True), eager):
        for _ in range(2):
            model(x)
        with pytest.MonkeyPatch.context() as patch:
            results.append(use(model, x, patch))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_a_python_that_reports_no_changes_gets_no_shortcuts(monkeypatch):
    for name in ("_tags_reader", "_watching_reader"):
        monkeypatch.setattr(python_api, name, lambda *_: lambda: 0)
    monkeypatch.setattr(python_api, "_fastest_reader", python_api._fastest_reader.__wrapped__)
    with pytest.warns(UserWarning, match="update Python"):
        read = python_api.versions_reader([{}])
    assert read() != read()


@pytest.mark.parametrize("reader", [python_api.versions_reader, python_api._watching_reader])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.Counter])
def test_each_way_of_writing_to_a_dictionary_is_seen(kind, reader):
    for write in (lambda x: x.update({"a": 1}), lambda x: x.setdefault("a"), lambda x: x.__setitem__("b", 1)):
        for watched in (kind(), kind(b=0)):
            read = reader([{"c": 0}, watched])
            first = read()
            assert read() == first
            write(watched)
            assert read() != first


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
