"""Logits that were never computed for the loss are right for whoever reads them."""

import copy
import functools
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.capture.heads import LazyHead
from distfuse.capture.log import CompileLog
from distfuse.mesh import chunks
from tests.support import DEVICE, TOLERANCE, VOCABULARY, distance, gradients_of, llama, tokens, train_step


@pytest.fixture(scope="module")
def models():
    eager = llama(layers=2, lora=False)
    return eager, distfuse.jit(copy.deepcopy(eager), strict=True)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ReversedInPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x


class ReversedWithGradients(Reversed):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            return x * 1


def written_through_a_view(logits):
    half, view = logits / 2, logits.view(-1, VOCABULARY)
    view.detach()[:, 3] = 7
    return torch.stack([logits, half])


READERS = {
    "argmax": lambda logits: logits.argmax(-1),
    "cast and index": lambda logits: logits.float()[1, -1],
    "list": lambda logits: torch.tensor(logits.tolist()),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "pickle": lambda logits: pickle.loads(pickle.dumps(logits.detach())),
    "copy": lambda logits: copy.deepcopy(logits.detach()),
    "pointer": lambda logits: torch.tensor(logits.data_ptr() != 0),
    "text": lambda logits: torch.tensor(len(str(logits)) > 100),
    "concatenation": lambda logits: torch.cat([logits, logits]),
    "turned": lambda logits: logits.mT[:, 2:5].float(),
    "write": written_through_a_view,
}


@pytest.mark.parametrize("name", READERS)
def test_reading_gives_eagers_values(name, models):
    want, got = (READERS[name](model(**tokens()).logits) for model in models)
    torch.testing.assert_close(got + 0, want + 0, rtol=1e-4, atol=1e-4)


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), labels[:, 1:].flatten(), **options)


LOSSES = {
    "own": shifted,
    "capped and smoothed": lambda logits, labels: shifted(torch.tanh(logits / 3) * 3, labels, label_smoothing=0.1),
    "per token": lambda logits, labels: shifted(logits.float(), labels, reduction="none").square().sum(),
    "with a penalty": lambda logits, labels: shifted(logits, labels) + logits.logsumexp(-1).mean(),
    "detached": lambda logits, labels: shifted(logits.detach(), labels) * logits.mean(),
    "through a function": lambda logits, labels: shifted(Doubled.apply(logits), labels),
    "with its own derivative": lambda logits, labels: shifted(Reversed.apply(logits), labels),
    "with its own derivative, in place": lambda logits, labels: shifted(ReversedInPlace.apply(logits / 2), labels),
    "with gradients on inside": lambda logits, labels: shifted(ReversedWithGradients.apply(logits), labels),
    "smoothed by NumPy": lambda logits, labels: shifted(logits, labels, label_smoothing=np.float64(0.3)),
    "with a hook": lambda logits, labels: (logits.register_hook(lambda grad: grad * 3), shifted(logits, labels))[1],
}


def per_token(logits, labels):
    losses = F.cross_entropy(logits[:, :-1].permute(0, 2, 1).contiguous() / 2, labels[:, 1:], reduction="none")
    return (losses * torch.arange(19, device=DEVICE))[1].mean()


LOSSES |= {
    "classes turned": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "classes turned, per token": per_token,
    "turned and sliced": lambda logits, labels: F.cross_entropy(logits.mT[:, :5], labels % 5),
    "turned twice": lambda logits, labels: shifted(logits.mT.mT, labels),
    "sequences turned": lambda logits, labels: shifted(logits.transpose(0, 1), labels.T),
    "not turned": lambda logits, labels: F.cross_entropy(logits, labels[:, :1].expand(-1, VOCABULARY) % 20),
    "read first": lambda logits, labels: (logits.sort(-1), shifted(logits, labels))[1],
    "in two steps": lambda logits, labels: F.nll_loss(logits.log_softmax(-1).flatten(0, 1), labels.flatten()),
}
# Why the logits are computed. For the other losses they never are.
REASONS = {
    "through a function": "autograd.Function",
    "with its own derivative": "autograd.Function",
    "with its own derivative, in place": "autograd.Function",
    "with gradients on inside": "autograd.Function",
    "with a hook": "a hook",
    "turned and sliced": "`slice` read",
    "turned twice": "`transpose` read",
    "sequences turned": "`transpose` read",
    "not turned": "`_log_softmax` read",
    "read first": "`sort` read them, and that does not run in chunks",
}


def notes_of_a_step(models, loss):
    """Compares the loss and its gradients with eager's."""
    batch, losses = tokens(padded=True), []
    models[1]._distfuse_log.declined.clear()
    for model in models:
        model.zero_grad()
        losses.append(loss(model(batch["input_ids"]).logits, batch["labels"]))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert distance(*map(gradients_of, models)) < 1e-4
    return distfuse.explain(models[1]).declined


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_on_them_has_eagers_gradients_and_one_note_if_they_are_computed(name, models):
    notes = notes_of_a_step(models, LOSSES[name])
    assert [REASONS[name] in note for note in notes] == [True] * (name in REASONS)


def test_a_head_inside_a_reentrant_checkpoint_passes_its_gradient_on(models):
    def gradient(model):
        hidden = torch.arange(6 * 64.0, device=DEVICE).view(6, 64).sin().requires_grad_()
        logits = checkpoint(lambda x: model.lm_head(x * 2), hidden, use_reentrant=True)
        F.cross_entropy(logits, torch.arange(6, device=DEVICE)).backward()
        return hidden.grad

    torch.testing.assert_close(*map(gradient, models), rtol=1e-4, atol=1e-4)


METRICS = {
    "sliced": lambda logits, labels: logits[:, :-1].sum(-1),
    "detached": lambda logits, labels: logits.detach().float(),
    "reshaped": lambda logits, labels: logits.reshape(-1, VOCABULARY).contiguous(),
    "scored": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    "added to a total": lambda logits, labels: torch.ones(logits.shape, device=DEVICE).add_(logits),
}


@pytest.mark.parametrize("name", METRICS)
def test_a_training_steps_logits_can_be_read_in_inference_mode(name, models):
    def metric(model):
        out = model(**(batch := tokens()))
        out.loss.backward()
        with torch.inference_mode():
            return METRICS[name](out.logits, batch["labels"]).clone()

    torch.testing.assert_close(*map(metric, models), rtol=1e-4, atol=1e-4)


def test_reading_them_without_gradients_needs_no_note(models):
    models[1]._distfuse_log.declined.clear()
    with torch.no_grad():
        models[1](**tokens()).logits.argmax(-1)
    assert not distfuse.explain(models[1]).declined


@pytest.mark.long(but=["lora"])
@pytest.mark.parametrize("dora", [False, True], ids=["lora", "dora"])
def test_a_head_with_lora_stays_lazy_and_another_kind_gets_one_note(dora):
    eager = llama(layers=1, target_modules=["lm_head"], use_dora=dora)
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    notes = notes_of_a_step((eager, compiled), LOSSES["in two steps"])
    assert ["no plain linear layer" in note for note in notes] == [True] * dora


@pytest.mark.long
def test_a_loss_of_ones_own_on_a_head_with_lora_runs_in_chunks_and_trains_the_adapter(monkeypatch):
    def outcome(model):
        loss = model(input_ids=ids).logits.log_softmax(-1).gather(-1, ids[..., None]).mean()
        return loss, torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad])

    eager, ids = llama(layers=2, target_modules=["v_proj", "lm_head"]), tokens(4, 80)["input_ids"]
    compiled, rows, evaluate = distfuse.jit(copy.deepcopy(eager), strict=True), [], chunks.evaluate
    monkeypatch.setattr("distfuse.compile.library.loss.CHUNK_BYTES", 1)
    monkeypatch.setattr(chunks, "evaluate", lambda parts: rows.append(len(parts[0].hidden)) or evaluate(parts))
    torch.testing.assert_close(outcome(compiled), outcome(eager), rtol=1e-4, atol=1e-6)
    explained = distfuse.explain(compiled)
    assert 0 < max(rows) <= 128 and not explained.declined
    assert "the head" not in {graph.region for graph in explained.graphs}


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_steps_own_loss_on_a_head_with_lora_never_holds_the_logits(dtype):
    eager = llama(dtype, layers=1, target_modules=["v_proj", "lm_head"], r=6)
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    for batch in (tokens(), tokens(3, 17, padded=True)):
        for got, want in zip(*(train_step(model, batch) for model in (compiled, eager))):
            assert distance(got, want) < TOLERANCE[dtype]
    explained = distfuse.explain(compiled)
    steps = [text for graph in explained.graphs if "step" in graph.stages for text in graph.stages.values()]
    assert not explained.declined and "= linear_cross_entropy(" in "".join(steps)
    assert not re.search(rf"= matmul\(.*, {VOCABULARY}\]", "\n".join(steps))
    if dtype == torch.float32:
        assert not notes_of_a_step((eager, compiled), LOSSES["in two steps"])


def test_a_cross_entropy_keeps_its_kernels_after_whole_rows_are_set_to_zero(models):
    def loss(logits, labels):
        return shifted((logits / 2).masked_fill(labels[..., None] % 3 == 0, 0), labels)

    before = distfuse.explain(models[1]).compilations
    assert not notes_of_a_step(models, loss)
    assert {graph.region for graph in distfuse.explain(models[1]).graphs[before:]} >= {"the head and its loss"}


def test_a_smoothing_that_changes_at_every_step_stays_fused_in_a_few_graphs(models):
    models = models[0], distfuse.jit(copy.deepcopy(models[0]), strict=True)
    weight = torch.rand(VOCABULARY, device=DEVICE)
    for step in range(1, 36):
        assert not notes_of_a_step(models, functools.partial(shifted, weight=weight, label_smoothing=step / 40))
    graphs = [graph for graph in distfuse.explain(models[1]).graphs if "head" in graph.region]
    assert ["= linear_cross_entropy(" in graph.stages["lowered"] for graph in graphs] == [True] * 6


def test_they_are_those_from_before_an_optimizer_step(models):
    def logits(model):
        model = copy.deepcopy(model)
        output = model(**tokens())
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
        return output.logits + 0

    torch.testing.assert_close(*map(logits, models), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "update",
    [
        lambda head: torch.optim.AdamW(head.parameters(), 0.1, fused=True).step(),
        lambda head: head.weight.detach().mul_(2),
        lambda head: setattr(head.weight, "data", head.weight.data * 2),
        lambda head: head.weight.data.mul_(2),
    ],
    ids=["a fused step", "a write", "new memory", "a write through data"],
)
def test_a_loss_on_them_is_that_from_before_the_head_changed(update, models):
    def loss(model):
        model, batch = copy.deepcopy(model), tokens()
        output = model(**batch)
        output.loss.backward()
        update(model.lm_head)
        return shifted(output.logits, batch["labels"]).detach()

    torch.testing.assert_close(*map(loss, models), rtol=1e-4, atol=1e-4)


WRITES = {
    "counted": lambda head, hidden: head.weight.mul_(2),
    "through data": lambda head, hidden: head.weight.data.neg_(),
    "to one element": lambda head, hidden: head.weight.data[5, 7].add_(1e-3),
    "rows swapped": lambda head, hidden: head.weight.data.copy_(head.weight.flip(0)),
    "to the bias": lambda head, hidden: head.bias.data[3].zero_(),
    "to the input": lambda head, hidden: hidden.data[0, 1].zero_(),
}


@functools.cache
def lazy_head():
    return LazyHead(CompileLog(strict=True))


def logits_of_a_head(lazy, trains=False):
    torch.manual_seed(0)
    head = torch.nn.Linear(64, 65).requires_grad_(False).to(DEVICE)
    hidden = torch.randn(1, 6, 64, device=DEVICE, requires_grad=trains)
    return lazy_head()(head, hidden) if lazy else head(hidden), head, hidden


@pytest.mark.parametrize("name", WRITES)
def test_after_a_write_to_a_frozen_head_copies_are_right_and_lazy_logits_raise(name):
    logits, head, hidden = logits_of_a_head(lazy=True)
    copiers = [torch.clone, torch.Tensor.cpu, lambda x: x.detach().clone(), lambda x: x.to(torch.float64, copy=True)]
    copiers.append(lambda x: x + 0)
    copies, want = [copier(lazy_head()(head, hidden)) for copier in copiers], head(hidden)
    WRITES[name](head, hidden)
    for kept in copies:
        assert type(kept) is torch.Tensor
        torch.testing.assert_close(kept.to(want), want, rtol=1e-4, atol=1e-4)
    for read in (torch.sum, lambda x: F.cross_entropy(x[0], torch.arange(6, device=DEVICE))):
        with pytest.raises(RuntimeError, match="changed in place"):
            read(logits)
    torch.testing.assert_close(lazy_head()(head, hidden) + 0, head(hidden), rtol=1e-4, atol=1e-4)


def test_the_usual_check_of_a_merge_compares_two_models():
    eager = llama(layers=1, target_modules=["embed_tokens"])
    eager.get_output_embeddings().weight = eager.get_input_embeddings().weight
    torch.nn.init.normal_(eager.get_input_embeddings().lora_embedding_A["default"])
    model, ids = distfuse.jit(copy.deepcopy(eager)), tokens()["input_ids"]
    before, lazy = model(ids).logits.detach().clone(), model(ids).logits.detach()
    model.merge_and_unload()
    torch.testing.assert_close(before, eager(ids).logits, rtol=1e-4, atol=1e-4)
    with pytest.raises(RuntimeError, match="changed in place"):
        lazy.sum()


def with_gradient_of_their_own(logits):
    logits.detach_().requires_grad = True
    F.cross_entropy(logits[0], torch.arange(6, device=DEVICE)).backward()
    logits.data = logits.grad


IN_PLACE = {
    "data": lambda x: setattr(x, "data", x.data / 2),
    "data of another shape and type": lambda x: setattr(x, "data", x.data[:, 1:].double()),
    "through data": lambda x: x.data.mul_(2),
    "unsqueeze": lambda x: x.unsqueeze_(0),
    "squeeze and scale": lambda x: x.squeeze_(0).div_(2),
    "transpose": lambda x: x.transpose_(0, 1),
    "as_strided": lambda x: x.as_strided_((2, 65), (130, 1), 65),
    "a slice": lambda x: x[:, 1:].mul_(2),
    "a slice's shape": lambda x: x[:, 1:].squeeze_(0).mul_(2),
    "item": lambda x: x.__setitem__((0, 2), 1.0),
    "after a detach": lambda x: (x + 0, kept := x.detach(), x.unsqueeze_(0), x.data.mul_((kept + 0).dim())),
    "gradient": with_gradient_of_their_own,
    "no gradient: resize": lambda x: x.resize_(3, 65),
    "no gradient: set": lambda x: x.set_(x.new_ones(2, 65).cumsum(1)),
    "no gradient: out": lambda x: torch.cumsum(x.new_ones(2, 65), 1, out=x.resize_(0)),
    "no gradient: foreach": lambda x: torch._foreach_mul_([x], 2),
    "no gradient: storage": lambda x: x.untyped_storage().fill_(0),
}
if DEVICE == "cpu":
    IN_PLACE["no gradient: apply"] = lambda x: x.apply_(abs).mul_(2)


@pytest.mark.parametrize("computed", [False, True])
def test_a_new_shape_under_a_view_that_needs_its_gradient_is_refused(computed):
    logits = logits_of_a_head(lazy=True, trains=True)[0] * 2
    view = (logits.mul_(2) if computed else logits)[:, 1:]
    with pytest.raises(RuntimeError, match="`transpose_` would reshape"):
        logits.transpose_(0, 1)
    del view
    assert logits.transpose_(0, 1).shape == (6, 1, 65)


@pytest.mark.parametrize("name", IN_PLACE)
def test_they_act_as_a_tensor_under_operations_in_place(name):
    def outcome(lazy):
        logits, _, hidden = logits_of_a_head(lazy, trains="no gradient" not in name)
        logits = logits * 2  # A linear layer's result may be a view, which autograd restricts.
        half = logits / 2
        IN_PLACE[name](logits)
        rows = logits.reshape(-1, 65)
        loss = F.cross_entropy(rows, torch.arange(len(rows), device=DEVICE))
        if loss.requires_grad and "another shape" not in name:
            loss.backward()
        return logits.shape, logits.stride(), logits + 0, half + 0, loss, hidden.grad

    torch.testing.assert_close(outcome(True), outcome(False), rtol=1e-4, atol=1e-4)
