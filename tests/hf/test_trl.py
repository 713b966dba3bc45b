"""trl's trainers log with a compiled model what they log without."""

import copy
import sys

import accelerate
import peft
import pytest
import tokenizers
import torch
import transformers

import distfuse
from distfuse.capture.heads import HeadCompiler
from distfuse.capture.log import CompileLog
from distfuse.hf import trl_losses
from tests.support import DEVICE, distance

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ROWS_FUNCTION = "a function of the logits"


@pytest.fixture(autouse=True)
def forget_the_precision():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(97)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w96", pad_token="w95")


def text(seed, length):
    return "".join(f"w{(seed * (k + 3) + k * k) % 90} " for k in range(length))


def records(kind, count=8):
    """Every fourth row is long, which makes for much padding."""
    for n in range(count):
        prompt, chosen, rejected = text(n + 1, 9 if n % 4 else 120), text(n + 20, 3 + n % 3), text(n + 40, 6 - n % 4)
        yield {
            "SFT": dict(prompt=prompt, completion=chosen),
            "KTO": dict(prompt=prompt, completion=chosen, label=n % 3 == 0),
            "DPO": dict(prompt=prompt, chosen=chosen, rejected=rejected),
            "Reward": dict(chosen=prompt + chosen, rejected=prompt + rejected),
        }.get(kind, dict(prompt=prompt))


def number_of_ones(completions, **_):
    return [float(completion.count("1")) for completion in completions]


def made_up_answers(input_ids, **_):
    answers = torch.tensor([[11, 21, 96, 95], [5, 1, 7, 96], [96, 95, 95, 95], [61, 2, 3, 4]], device=DEVICE)
    return torch.cat([input_ids, answers], 1)


@pytest.fixture
def train(tiny_llama, tmp_path):
    def run(kind, compiled=None, lora=True, other=False, evaluates=False, rows=4, generates=False, **settings):
        """Gives the trainer and its log. The model is `compiled` "before" or "after" the trainer is made.

        Four `rows` make one batch, and so few graphs.
        """
        model, more = tiny_llama(pad_token_id=95, eos_token_id=96), {}
        if kind == "Reward":
            model.config.num_labels = 1
            model = transformers.LlamaForSequenceClassification(model.config)
        if other or kind == "Distillation":
            name = "teacher_model" if kind == "Distillation" else "ref_model"
            more[name] = tiny_llama(hidden_size=16, pad_token_id=95, eos_token_id=96)
        if not generates:
            model.generate = made_up_answers
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["v_proj"]))
        if compiled == "before":
            distfuse.jit(model, strict=True)
        if kind in ("GRPO", "RLOO", "Distillation"):
            settings |= dict(max_completion_length=4)
        if kind in ("GRPO", "RLOO"):
            settings, more = settings | dict(num_generations=2), dict(reward_funcs=number_of_ones)
        quiet = dict(logging_steps=1, save_strategy="no", report_to="none", disable_tqdm=True, use_cpu=DEVICE == "cpu")
        usual = dict(learning_rate=0.1, optim="sgd", max_steps=2, per_device_train_batch_size=4, bf16=False)
        config = getattr(trl, f"{kind}Config")(str(tmp_path), **quiet | usual | settings)
        data = datasets.Dataset.from_list(list(records(kind, 2 if kind in ("GRPO", "RLOO") else rows)))
        trainer = getattr(trl, f"{kind}Trainer")(
            model=model, args=config, train_dataset=data, eval_dataset=data, processing_class=tokenizer(), **more
        )
        if compiled == "after":
            distfuse.jit(trainer.model, strict=True)
        trainer.train()
        if evaluates:
            trainer.evaluate()
        timed = ("time", "second", "flos", "mfu")
        history = trainer.state.log_history
        return trainer, [{key: x for key, x in row.items() if not any(w in key for w in timed)} for row in history]

    return run


def assert_same_logs(got, want, tolerance=1e-4):
    assert all(row["grad_norm"] > 0 for row in want[:2])
    assert got == [pytest.approx(row, rel=tolerance, abs=tolerance / 10, nan_ok=True) for row in want]


def regions_of(model):
    return {graph.region for graph in distfuse.explain(model).graphs}


CASES = {
    "SFT": dict(kind="SFT", compiled="after"),
    "DPO": dict(kind="DPO", compiled="before", other=True),
    "KTO": dict(kind="KTO", compiled="after", loss_type="apo_zero_unpaired"),
    "GRPO": dict(kind="GRPO", compiled="after", temperature=0.8),
    "Reward": dict(kind="Reward", compiled="after"),
    "Distillation": dict(kind="Distillation", compiled="after", beta=0.3, temperature=2.0),
    "SFT, evaluated": dict(kind="SFT", compiled="before", rows=8, evaluates=True, gradient_accumulation_steps=2),
    "SFT, all weights": dict(kind="SFT", compiled="after", lora=False, loss_type="dft"),
    "DPO, weighted": dict(kind="DPO", compiled="after", rows=8, use_weighting=True, evaluates=True),
    "DPO, all weights": dict(kind="DPO", compiled="after", lora=False, other=True),
    "KTO, with a reference": dict(kind="KTO", compiled="before", other=True),
    "GRPO, generating": dict(kind="GRPO", compiled="before", generates=True, beta=0.1, entropy_coef=0.1),
    "RLOO": dict(kind="RLOO", compiled="after"),
    "SFT, smoothed": dict(kind="SFT", compiled="after", loss_type="nll", label_smoothing_factor=0.1),
    "Distillation, all weights": dict(kind="Distillation", compiled="before", lora=False, generates=True, beta=1.0),
}


@pytest.mark.long(but=["SFT", "DPO", "KTO", "GRPO", "Reward", "Distillation"])
@pytest.mark.parametrize("case", CASES)
def test_a_trainer_logs_what_it_does_without_jit(case, train):
    (_, want), (trainer, got) = train(**CASES[case] | dict(compiled=None)), train(**CASES[case])
    assert_same_logs(got, want)
    explained = distfuse.explain(trainer.model)
    assert not explained.fallbacks and not explained.graph_breaks
    assert "LlamaDecoderLayer" in regions_of(trainer.model)
    assert (ROWS_FUNCTION in regions_of(trainer.model)) == (case != "Reward")
    assert not any("all the logits" in note for note in explained.declined)
    assert case in ("Reward", "SFT, smoothed") or explained.tokens_computed < 0.8 * explained.tokens_given
    for other in filter(None, [getattr(trainer, "ref_model", None), *getattr(trainer, "teacher_models", {}).values()]):
        assert "LlamaDecoderLayer" in regions_of(other)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_prompt_that_rows_share_is_computed_once(kind, train, monkeypatch):
    def equally_long(_kind, count):
        return [dict(prompt=text(n + 1, 200), chosen=text(n + 20, 4), rejected=text(n + 40, 4)) for n in range(count)]

    monkeypatch.setattr(sys.modules[__name__], "records", equally_long)
    (_, want), (trainer, got) = train(kind), train(kind, "after")
    assert_same_logs(got, want)
    explained = distfuse.explain(trainer.model)
    assert explained.tokens_computed < 0.7 * explained.tokens_given


@pytest.mark.long
@pytest.mark.parametrize(("kind", "module"), [("SFT", "utils"), ("Distillation", "distillation_trainer")])
def test_the_head_takes_only_the_scored_rows_as_trl_passes_them_on_a_gpu(kind, module, train, monkeypatch):
    monkeypatch.setattr(f"trl.trainer.{module}._use_triton", lambda _device: True)
    (_, want), (_, got) = train(kind), train(kind, "after")
    assert_same_logs(got, want)


@pytest.mark.long
def test_with_trls_default_precision_the_logs_are_close(train):
    (_, want), (_, got) = (train("SFT", compiled, bf16=True) for compiled in (None, "after"))
    assert_same_logs(got, want, tolerance=2e-2)


@pytest.mark.long
def test_with_a_trl_whose_inner_names_differ_its_own_loss_runs(train, monkeypatch):
    trl.SFTTrainer  # noqa: B018
    module = sys.modules["trl.trainer.utils"]

    class Renamed(module._ChunkedLogProbFunction):
        @staticmethod
        def forward(ctx, *arguments):
            return trl.kernels.ChunkedLogProbFunction.forward(ctx, *arguments)

    monkeypatch.setattr(module, "_ChunkedLogProbFunction", Renamed)
    (_, want), (trainer, got) = train("SFT"), train("SFT", "after")
    assert_same_logs(got, want)
    assert any("trl's own loss runs" in note for note in distfuse.explain(trainer.model).declined)
    assert ROWS_FUNCTION not in regions_of(trainer.model)


@pytest.mark.parametrize(("stand_in", "count"), [(trl_losses.token_scores, 9), (trl_losses.divergence, 12)])
def test_an_option_that_ours_lacks_goes_to_trls_own_loss(stand_in, count):
    compiler, arguments = HeadCompiler(log := CompileLog()), (*[()] * count, None, 90)
    assert stand_in(compiler, lambda *given: given, *arguments) == arguments
    assert any("trl's own loss ran" in note for note in log.declined)


def head(width, dtype, seed):
    torch.manual_seed(seed)
    shapes = (40, width), (301, width), (301,)
    return [torch.randn(shape, device=DEVICE).mul(0.5).to(dtype).requires_grad_() for shape in shapes]


def assert_stands_in(ours, theirs, arguments, tolerance, differentiated):
    def outcome(function):
        given = copy.deepcopy(arguments)
        results = function(*given)
        total = sum((results[n] * torch.linspace(-1, 2, 40, device=DEVICE)).sum() for n in differentiated)
        return [*results, *torch.autograd.grad(total, [x for x in given[:3] if x.requires_grad])]

    compiler = HeadCompiler(CompileLog(strict=True))
    for got, want in zip(outcome(lambda *given: ours(compiler, None, *given)), outcome(theirs.apply), strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert (got.dtype, got.shape, got.requires_grad) == (want.dtype, want.shape, want.requires_grad)
            assert distance(got.detach(), want.detach()) < tolerance


PRECISIONS = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)], ids=["fp32", "bf16"]
)


@pytest.mark.long(but=["entropy-bf16"])
@PRECISIONS
@pytest.mark.parametrize("differentiated", [[0], [0, 1]], ids=["frozen", "entropy"])
def test_the_kernels_of_token_scores_agree_with_trls(differentiated, dtype, tolerance, kernels):
    hidden, weight, bias = head(32, dtype, 0)
    with torch.no_grad():  # Ties, of which the first is the best.
        weight[7], bias[7] = weight[3], bias[3].add_(6)
    for x in (weight, bias):
        x.requires_grad_(len(differentiated) > 1)
    labels = torch.arange(40, device=DEVICE) % 8
    outputs = "log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
    arguments = [hidden, weight, bias, labels, 0.7, 128, 20.0, 1.5, outputs, None, None]
    from trl.kernels import ChunkedLogProbFunction

    assert_stands_in(trl_losses.token_scores, ChunkedLogProbFunction, arguments, tolerance, differentiated)


@pytest.mark.long(but=["0.3-bf16"])
@PRECISIONS
@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_kernels_of_a_divergence_agree_with_trls(beta, dtype, tolerance, kernels):
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    arguments = [*head(32, dtype, 0), *head(16, dtype, 1), beta, 2.0, 1.5, 20.0, 0.5, None]
    assert_stands_in(trl_losses.divergence, ChunkedDivergenceFunction, arguments, tolerance, [0])
