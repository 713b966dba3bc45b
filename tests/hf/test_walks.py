"""A compiled model remembers its walks over its modules, and answers as an uncompiled one would."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import distfuse
from distfuse.hf.walks import listing_modules
from tests.support import WATCHERS_MISS_WRITES, llama


class AlwaysEvaluating(nn.Identity):
    def train(self, mode=True):
        return super().train(False)


def layers(model):
    return model.base_model.model.model.layers


def answers(model):
    model.train()
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return (
        [names[id(parameter)] for parameter in model.parameters()],
        list(model.parameters(recurse=False)),
        [module.training for module in model.modules()],
        [model.num_parameters(trainable, exclude_embeddings=True) for trainable in (False, True)],
    )


CHANGES = {
    "a mode": lambda model: layers(model)[1].mlp.eval(),
    "a flag": lambda model: setattr(layers(model)[1].mlp.act_fn, "training", False),
    "a new module": lambda model: layers(model)[0].mlp.add_module("more", nn.Linear(2, 2).eval()),
    "a lost block": lambda model: layers(model).__delitem__(1),
    "a new parameter": lambda model: layers(model)[2].register_parameter("more", nn.Parameter(torch.ones(3))),
    "a tie": lambda model: setattr(layers(model)[1].input_layernorm, "weight", layers(model)[0].input_layernorm.weight),
    "a size": lambda model: setattr(layers(model)[0].input_layernorm.weight, "data", torch.ones(3)),
    "a thaw": lambda model: layers(model)[0].requires_grad_(),
    "a class": lambda model: setattr(layers(model)[0].mlp.act_fn, "__class__", AlwaysEvaluating),
    "a dictionary": lambda model: setattr(layers(model)[0].mlp, "_modules", {}),
    "a method": lambda model: setattr(mlp := layers(model)[0].mlp, "train", lambda _: nn.Module.train(mlp, False)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_walks_is_seen(change):
    models = llama(), distfuse.jit(llama())
    for model in models:
        answers(model)
        change(model)
    assert answers(models[0]) == answers(models[1])


@pytest.mark.skipif(WATCHERS_MISS_WRITES, reason="every dictionary counts as written to")
def test_an_unchanged_model_is_not_walked_again(monkeypatch):
    model, visited = distfuse.jit(llama()), []
    for name in ("named_modules", "named_children"):
        original = getattr(nn.Module, name)
        monkeypatch.setattr(nn.Module, name, lambda self, *a, f=original, **k: visited.append(self) or f(self, *a, **k))
    for _ in range(2):
        visited.clear()
        norm = layers(model)[0].input_layernorm
        norm.weight, norm.weight = None, norm.weight  # As under tp, a place holds something else for a while.
        model.train().zero_grad()
        model.num_parameters(exclude_embeddings=True)
    assert visited and not set(visited) & set(layers(model).modules())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_walks_its_own_modules(duplicate):
    model = distfuse.jit(llama())
    before, other = answers(model), duplicate(model)
    assert answers(other) == before and not set(other.parameters()) & set(model.parameters())
    other.eval()
    assert layers(model)[0].training and not layers(other)[0].training


def test_a_replaced_parameter_is_not_kept_alive():
    model = distfuse.jit(llama())
    answers(model)
    weight = weakref.ref(layers(model)[0].input_layernorm.weight)
    model.to("meta")
    gc.collect()
    assert weight() is None


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_part_is_walked_as_usual():
    models = llama(), distfuse.jit(llama())
    for model in models:
        layers(model)[1].more = torch.jit.script(nn.Linear(2, 2))
        answers(model)
        layers(model)[1].more.eval()
    assert answers(models[0]) == answers(models[1])


@pytest.mark.parametrize("off", [0, 1, 3], ids=["all on", "irregular", "all off"])
def test_disable_adapter_does_what_pefts_own_does_without_describing_the_layers(off, monkeypatch):
    def states(model):
        for block in layers(model)[:off]:
            for layer in (x for x in block.modules() if hasattr(x, "lora_A")):
                layer.enable_adapters(False)
        with warnings.catch_warnings(record=True, action="always") as said, model.disable_adapter():
            inside = [x.disable_adapters for x in model.modules() if hasattr(x, "lora_A")]
        after = [x.disable_adapters for x in model.modules() if hasattr(x, "lora_A")]
        return inside, after, [x.requires_grad for x in model.parameters()], [str(x.message) for x in said]

    want, model = states(llama()), distfuse.jit(llama())
    monkeypatch.setattr(type(model), "get_model_status", None)
    assert states(model) == want and bool(want[3]) == (off == 1)
    assert not any("modules" in vars(x) for x in model.modules())


def test_a_model_that_is_copied_while_its_modules_are_listed_walks_as_usual():
    model = distfuse.jit(llama())
    with listing_modules(model):
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model.get_base_model()))
    for twin in copies:
        walk = twin.modules()
        next(walk).add_module("late", late := nn.Identity())
        assert late in list(walk)
