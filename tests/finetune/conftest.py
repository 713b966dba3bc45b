from datetime import datetime

import pytest

from distfuse.hf.finetune.options import Options

CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer():
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=CHAT_TEMPLATE)


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=257, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def prepare(tmp_path, tokenizer):
    """Takes data, or a file's name and content, as far as a job does before it loads the model."""
    from distfuse.hf.finetune import preparing
    from distfuse.hf.finetune.chats import Template

    def run(name, content=None, **options):
        if content is not None:
            name = tmp_path / name
            name.parent.mkdir(parents=True, exist_ok=True)
            name.write_bytes(content if isinstance(content, bytes) else content.encode())
        run.said = []
        chosen, template = Options(**{"data": str(name)} | options), Template(tokenizer, datetime(2026, 3, 4))
        (scratch := tmp_path / ".scratch").mkdir(exist_ok=True)
        rows = preparing.prepare(str(name), chosen.split, chosen, template, scratch / "rows", run.said.append).rows
        return [preparing.marked(row, tokenizer, None) for row in rows]

    return run
