"""Trainer filters NaN losses by an early copy, and logs what it would have logged."""

import copy
import math
import pickle

import pytest
import torch
import transformers

import distfuse
from distfuse.hf import early_loss


class Spoiling(transformers.Trainer):
    """The second step's loss is not finite, though its gradients are."""

    before = after = 0.0

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) + (self.before if self.state.global_step == 1 else 0)

    def training_step(self, *args, **kwargs):
        self.last = loss = super().training_step(*args, **kwargs)
        if self.state.global_step == 1 and self.after:
            loss.data.add_(self.after)
        return loss


def train(model, folder, before=0.0, after=0.0):
    quiet = dict(save_strategy="no", report_to="none", use_cpu=not torch.cuda.is_available())
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=3, logging_steps=3, per_device_train_batch_size=2, **quiet
    )
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8) * n % 97) for n in range(6)]
    trainer = Spoiling(model, arguments, train_dataset=rows)
    trainer.before, trainer.after = before, after
    trainer.train()
    return trainer


@pytest.fixture(scope="module")
def models(tiny_llama):
    return distfuse.jit(tiny_llama(), strict=True), tiny_llama()


@pytest.mark.parametrize(
    ("spoiled", "early_tests"), [({"before": math.nan}, 5), ({"before": math.inf}, 6), ({"after": math.nan}, 4)]
)
def test_a_loss_that_is_not_finite_stays_out_of_the_log(spoiled, early_tests, models, tmp_path, monkeypatch):
    waits, send = [], early_loss.send_to_host

    def counted(loss):
        wait = send(loss)
        return lambda: waits.append(loss) or wait()

    monkeypatch.setattr(early_loss, "send_to_host", counted)
    got, want = (train(copy.deepcopy(model), tmp_path, **spoiled).state.log_history[0]["loss"] for model in models)
    assert math.isfinite(want) and got == pytest.approx(want, rel=1e-4)
    assert len(waits) == early_tests  # None of them for the eager model.


def test_a_subclass_of_trainer_can_use_the_loss_as_a_plain_tensor(models, tmp_path):
    loss, want = (train(copy.deepcopy(model), tmp_path).last for model in models)
    for made in (loss * 1, torch.stack([loss])[0], copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert type(made) is torch.Tensor
        torch.testing.assert_close(made, want, rtol=1e-4, atol=0)
    assert torch.isnan(loss).device == loss.device
    assert repr(loss) == repr(loss * 1) and f"{loss:.2f}" == f"{want:.2f}"
