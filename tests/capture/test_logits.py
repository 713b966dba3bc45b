"""Logits that were never computed for the loss are right for whoever reads them."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import distfuse
from tests.support import VOCABULARY, distance, gradients_of, llama, tokens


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
    "with a hook": lambda logits, labels: (logits.register_hook(lambda grad: grad * 3), shifted(logits, labels))[1],
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_on_them_has_eagers_gradients(name, models):
    batch, losses = tokens(padded=True), []
    for model in models:
        model.zero_grad()
        losses.append(LOSSES[name](model(batch["input_ids"]).logits, batch["labels"]))
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert distance(*map(gradients_of, models)) < 1e-4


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
    ],
    ids=["a fused step", "a write", "new memory"],
)
def test_a_loss_on_them_is_that_from_before_the_head_changed(update, models):
    def loss(model):
        model, batch = copy.deepcopy(model), tokens()
        output = model(**batch)
        output.loss.backward()
        update(model.lm_head)
        return shifted(output.logits, batch["labels"]).detach()

    torch.testing.assert_close(*map(loss, models), rtol=1e-4, atol=1e-4)


def test_reading_after_a_frozen_head_was_overwritten_is_an_error():
    model = distfuse.jit(llama(layers=2))
    logits = model(**tokens()).logits
    model.get_output_embeddings().weight.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        logits.sum()
