import peft
import pytest
import torch
import transformers

from distfuse.hf.finetune import models
from distfuse.hf.finetune.errors import InputError
from distfuse.hf.finetune.options import Options

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
# Routers that are a parameter, a parameter beside a linear gate, and a linear.
MIXTURES = {
    "mixtral": ({"num_local_experts": 4}, {"mlp.gate"}),
    "qwen2_moe": (
        {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
        {"mlp.gate", "mlp.shared_expert_gate"},
    ),
    "llama4_text": ({"num_local_experts": 4, "intermediate_size_mlp": 16}, {"feed_forward.router"}),
}


def tiny(family, **sizes):
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES, **sizes))


def adapters(model):
    found = [(name.partition("layers.0.")[2], weight.shape) for name, weight in model.named_parameters()]
    return {name.partition(".lora_A")[0]: shape for name, shape in found if "lora_A" in name}


@pytest.mark.parametrize("family", MIXTURES)
def test_a_router_gets_an_adapter_only_if_asked_and_all_else_keeps_its_own(family, tmp_path):
    sizes, routers = MIXTURES[family]
    plain, asked = (models.adapt(tiny(family, **sizes), Options(lora_routers=wish)) for wish in (False, True))
    assert adapters(asked).keys() >= routers
    assert adapters(plain) == {name: shape for name, shape in adapters(asked).items() if name not in routers}
    plain.save_pretrained(tmp_path)
    assert adapters(peft.PeftModel.from_pretrained(tiny(family, **sizes), tmp_path)) == adapters(plain)


def test_the_adapters_are_as_the_options_say():
    options = Options(rank=2, lora_alpha=3.0, lora_dropout=0.25, lora_targets=["q_proj", "mlp.up_proj"])
    model = models.adapt(tiny("llama"), options)
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    assert adapters(model) == {"self_attn.q_proj": (2, 16), "mlp.up_proj": (2, 16)}
    assert (layer.scaling["default"], layer.lora_dropout["default"].p) == (1.5, 0.25)


@pytest.mark.parametrize("targets", [["query"], ["q_proj", "query"]])
def test_a_target_that_the_model_lacks_is_refused_with_those_that_it_has(targets):
    with pytest.raises(InputError, match=r"query.*k_proj"):
        models.adapt(tiny("llama"), Options(lora_targets=targets))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", ["lm_head"]), ("llama", ["embed_tokens"]), ("llama", None), ("gpt2", None), ("mixtral", None)],
)
def test_the_merged_model_computes_what_the_adapted_one_does(family, targets, tokenizer, tmp_path):
    tiny(family, tie_word_embeddings=True).save_pretrained(tmp_path / "model")
    options = Options(str(tmp_path / "model"), output=tmp_path, dtype="fp32", lora_targets=targets)
    model = models.load_adapted(options, torch.device("cpu")).eval()
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(tmp_path)
    models.merge(options, tokenizer, tmp_path / "merged")
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.arange(1, 9)[None]
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
    assert merged.config.tie_word_embeddings == (targets is None)


def test_a_folder_without_a_tokenizer_or_with_cut_off_weights_is_named(tmp_path):
    transformers.Qwen2Config(**SIZES).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut off")
    options = Options(str(tmp_path), dtype="fp32")
    with pytest.raises(InputError, match="tokenizer"):
        models.load_tokenizer(options)
    with pytest.raises(InputError, match="are damaged"):
        models.load_adapted(options, torch.device("cpu"))
