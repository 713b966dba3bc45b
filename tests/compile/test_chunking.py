"""A graph whose widest stretch runs in chunks of tokens computes what it does whole, in less memory."""

import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse.capture.backend import Variants
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.log import LOG
from distfuse.compile.partition import Saving
from distfuse.compile.schedule.footprint import footprint
from tests.support import DEVICE, data, distance, gradients_of, leaf, llama, tokens, train_step


def saving_as(patch, saving):
    patch.setattr(Variants, "current", lambda self: self[saving if self.convention.differentiable else Saving.ALL])


def programs(model):
    return [graph.program for each in vars(model)[LOG].compilations for graph in each.graphs]


def loops_in(program):
    return [sum(x.op == "loop" for x in plan.schedule.graph.values) for plan in (program.forward, program.backward)]


SIZES = {"hidden_size": 96, "intermediate_size": 320}
MODELS = {
    "dropout": lambda: (llama(layers=2, sizes=SIZES, lora_dropout=0.2), {}),
    "halves": lambda: (llama(torch.bfloat16, layers=2, sizes=SIZES, lora_dropout=0.2), {}),
    "full": lambda: (llama(layers=2, lora=False, sizes=SIZES | {"mlp_bias": True}), {}),
    "fp8": lambda: (
        llama(torch.bfloat16, 2, sizes={"hidden_size": 256, "intermediate_size": 512}),
        {"precision": "fp8"},
    ),
}


@pytest.mark.long(but=["dropout-CHUNKED_ATTENTION"])
@pytest.mark.parametrize("saving", [Saving.CHUNKED_ATTENTION, Saving.CHUNKED_INPUTS], ids=lambda x: x.name)
@pytest.mark.parametrize("name", MODELS)
def test_a_block_in_chunks_has_the_same_gradients(name, saving, monkeypatch):
    def step(each, batch):
        """A block is traced once for both ways of saving, so this notes which plan ran."""
        saving_as(monkeypatch, each)
        torch.manual_seed(0)
        gradients = train_step(model, batch)[1]
        (block,) = {graph for graph in ran if "= attention(" in graph.program.stages["lowered"]}
        ran.clear()
        return gradients, block.program

    (model, options), ran, run = MODELS[name](), [], CompiledGraph.run_forward
    monkeypatch.setattr(CompiledGraph, "run_forward", lambda self, args: ran.append(self) or run(self, args))
    distfuse.jit(model, strict=True, **options)
    # As many tokens as a hidden state has numbers, and then a last chunk that is short.
    for batch in [tokens(2, 48), tokens(3, 70)]:
        found, blocks = zip(step(Saving.INPUTS, batch), step(saving, batch))
        assert list(map(loops_in, blocks)) == [[0, 0], [1, 1]]
        assert distance(*found) < (1e-5 if name in ("dropout", "full") else 1e-2)
    peaks = [footprint(block.backward.schedule)([3, 70])[1] for block in blocks]
    assert peaks[1] < peaks[0]


class Mixing(torch.nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.up, self.down, self.mix = torch.nn.Linear(16, 80), torch.nn.Linear(80, 16), mix

    def forward(self, x):
        return self.down(self.mix(F.gelu(self.up(x))))


MIXES = {
    "none": lambda h: h * h.amax(-1, keepdim=True),
    "flip": lambda h: h * h.flip(1),
    "mean": lambda h: h - h.mean((0, 1)),
    "rows": lambda h: h * h.amax(1, keepdim=True),
    "shift": lambda h: h + F.pad(h, (0, 0, 1, -1)),
    "places": lambda h: h * torch.arange(h.shape[1], device=h.device)[:, None],
    "transposed": lambda h: h + h.transpose(0, 1).reshape(h.shape),
    "cumsum": lambda h: h.cumsum(1),
    "gram": lambda h: (h.flatten(0, 1) @ h.flatten(0, 1).T @ h.flatten(0, 1)).view(h.shape),
}


@pytest.mark.parametrize("name", MIXES)
@pytest.mark.long(but=["interpreter-*", "triton-*", "reference-none"])
def test_what_mixes_tokens_is_never_cut(name, executor, monkeypatch):
    saving_as(monkeypatch, Saving.CHUNKED_INPUTS)
    model, x, dy, found = Mixing(MIXES[name]).to(DEVICE), leaf(2, 40, 16), data(2, 40, 16), []
    for compile_ in (lambda model: model, distfuse.jit):
        model.zero_grad()
        y = compile_(model)(x)
        y.backward(dy, inputs=[*model.parameters()], retain_graph=True)
        found.append([y, gradients_of(model), *torch.autograd.grad(y, x, dy)])
    assert max(map(distance, *found)) < 1e-5
    assert name != "none" or loops_in(*programs(model)) == [1, 1]


@pytest.mark.long
def test_a_loops_kernels_are_explained_verified_and_profiled(kernels, monkeypatch, tmp_path):
    saving_as(monkeypatch, Saving.CHUNKED_INPUTS)
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    model = distfuse.jit(Mixing(MIXES["none"]).to(DEVICE))
    with distfuse.profile(tmp_path):
        model(leaf(2, 40, 16)).sum().backward()
    assert {fusion.direction for fusion in distfuse.explain(model).fusions if "erf" in fusion.ops} == {
        "forward",
        "backward",
    }
    assert any("fused_erf" in path.read_text(errors="replace") for path in tmp_path.rglob("*.json"))
