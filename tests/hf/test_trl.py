import accelerate
import peft
import pytest
import tokenizers
import torch
import transformers

import distfuse

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def forget_the_precision():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_sft_trainer_with_its_defaults_runs_compiled_layers(tiny_llama, tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(97)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="96", pad_token="95")
    texts = [" ".join(str(n * k % 90) for k in range(5 + n % 4)) + " " for n in range(8)]

    def train(prepare):
        model = prepare(peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=4, target_modules="all-linear")))
        quiet = dict(logging_steps=1, save_strategy="no", report_to="none", use_cpu=not torch.cuda.is_available())
        config = trl.SFTConfig(str(tmp_path), learning_rate=3e-2, **quiet)
        data = datasets.Dataset.from_dict({"text": texts})
        trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
        trainer.train()
        return model, [entry["loss"] for entry in trainer.state.log_history[:-1]]

    _, want = train(lambda model: model)
    model, got = train(distfuse.jit(strict=True))
    assert want[-1] < want[0] - 0.3
    assert got == pytest.approx(want, rel=1e-2)  # bf16
    explained = distfuse.explain(model)
    assert {fusion.direction for fusion in explained.fusions if fusion.region == "LlamaDecoderLayer"} == {
        "forward",
        "backward",
    }
    assert not explained.fallbacks
