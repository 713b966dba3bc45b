"""Speech, encoders with windows, layers that share keys, and diffusion."""

import peft
import pytest
import torch
import transformers

import distfuse
from tests.support import distance, gradients_of

pytestmark = pytest.mark.long
TOKENS = {"vocab_size": 97, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def with_lora(zoo, base, targets):
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets))
    return zoo.randomise_adapters(model).to(zoo.device).train()


def test_whisper_trains(zoo):
    torch.manual_seed(0)
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    config = transformers.WhisperConfig(
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        decoder_start_token_id=1,
        use_cache=False,
        **sizes,
        **TOKENS,
    )
    compiled, eager = zoo.pair(
        with_lora(zoo, transformers.WhisperForConditionalGeneration(config), ["q_proj", "v_proj"])
    )
    zoo.agree(
        compiled, eager, {"input_features": torch.randn(2, 8, 20).to(zoo.device), "labels": zoo.batch()["labels"]}
    )
    assert len(zoo.graphs(compiled, "Layer")) == 2
    zoo.assert_whole(compiled)


def test_modernbert_trains(zoo):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 2}
    config = transformers.ModernBertConfig(local_attention=4, cls_token_id=1, sep_token_id=2, **sizes, **TOKENS)
    compiled, eager = zoo.pair(with_lora(zoo, transformers.ModernBertForMaskedLM(config), ["Wqkv"]))
    zoo.agree(compiled, eager, zoo.batch())
    assert len(zoo.graphs(compiled, "Layer")) == 2  # The first block has no norm.
    zoo.assert_whole(compiled)


def test_gemma_4_takes_one_graph_for_each_kind_of_layer(zoo):
    settings = {"num_hidden_layers": 10, "layer_types": ["sliding_attention", "full_attention"] * 5, "use_cache": False}
    settings |= {"sliding_window": 5, "global_head_dim": 16, "num_kv_shared_layers": 4}
    settings |= {"vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
    compiled, eager = zoo.pair(zoo.build("gemma4_text", settings=settings, target_modules=["q_proj", "v_proj"]))
    zoo.agree(compiled, eager, zoo.batch())
    # With a window and without: those that keep their keys, that hand them on, and that take them.
    assert len(zoo.graphs(compiled, "Layer")) == 6
    zoo.assert_whole(compiled)


def flux(diffusers):
    sizes = {"num_layers": 2, "num_single_layers": 2, "attention_head_dim": 16, "num_attention_heads": 2}
    sizes |= {"in_channels": 4, "joint_attention_dim": 24, "pooled_projection_dim": 8, "axes_dims_rope": (4, 6, 6)}
    inputs = {"hidden_states": torch.randn(2, 9, 4), "encoder_hidden_states": torch.randn(2, 5, 24)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "img_ids": torch.rand(9, 3), "txt_ids": torch.zeros(5, 3)}
    return diffusers.FluxTransformer2DModel(**sizes), inputs | {"timestep": torch.rand(2)}


def unet(diffusers):
    sizes = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4, "cross_attention_dim": 24}
    sizes |= {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "attention_head_dim": 2}
    sizes |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")}
    inputs = {"sample": torch.randn(2, 4, 8, 8), "encoder_hidden_states": torch.randn(2, 5, 24)}
    return diffusers.UNet2DConditionModel(**sizes), inputs | {"timestep": torch.tensor([3, 700])}


@pytest.mark.parametrize("make", [flux, unet])
def test_a_diffusion_model_trains(zoo, make):
    torch.manual_seed(0)
    base, inputs = make(pytest.importorskip("diffusers"))
    compiled, eager = zoo.pair(with_lora(zoo, base, ["to_q", "to_v"]))
    got, expected = (
        model(**{name: x.to(zoo.device) for name, x in inputs.items()}).sample for model in (compiled, eager)
    )
    for sample in got, expected:
        sample.square().mean().backward()
    assert (
        distance(got.detach(), expected.detach()) < 1e-4
        and distance(gradients_of(compiled), gradients_of(eager)) < 1e-3
    )
    assert distfuse.explain(compiled).fusions and not distfuse.explain(compiled).graph_breaks
