"""Vision-language models take any number and size of images in the same graphs."""

import peft
import pytest
import torch
import transformers

import distfuse

IMAGE = 2
TEXT = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "use_cache": False}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.1}
TEXT |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
ROTATING = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
TOWER |= {"initializer_range": 0.2}
SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP |= {"image_size": 8, "patch_size": 2}
FAMILIES = {
    "qwen3_vl": {"text_config": ROTATING, "vision_config": TOWER | {"deepstack_visual_indexes": [0]}},
    "qwen2_5_vl": {"text_config": ROTATING, "vision_config": TOWER | {"window_size": 8, "fullatt_block_indexes": [1]}},
    "mistral3": {"text_config": TEXT, "vision_config": SIGLIP | {"image_size": 16, "head_dim": 16}},
    "gemma3": {"text_config": TEXT, "vision_config": SIGLIP, "mm_tokens_per_image": 4},
}


def build(zoo, family, attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    config.image_token_id = IMAGE
    base = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for name, parameter in base.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # It starts as zeros.
            torch.nn.init.normal_(parameter)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["qkv", "q_proj"]))
    return zoo.randomise_adapters(model).to(zoo.device).train()


def batch(zoo, family, length, *images):
    """Each image is a height and a width in patches. The first half of them go to the first row."""
    inputs, ends = zoo.batch(length=length), [1, 1]
    for number, (height, width) in enumerate(images):
        row, count = 2 * number // len(images), 4 if family == "gemma3" else height * width // 4
        inputs["input_ids"][row, ends[row] : ends[row] + count] = IMAGE
        ends[row] += count + 1
    if family == "mistral3":
        sizes = 2 * torch.tensor(images, device=zoo.device)
        return inputs | {"image_sizes": sizes, "pixel_values": torch.randn(len(images), 3, 12, 12, device=zoo.device)}
    inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).int()
    if images and family == "gemma3":
        inputs["pixel_values"] = torch.randn(len(images), 3, 8, 8, device=zoo.device)
    elif images:
        inputs["pixel_values"] = torch.randn(sum(h * w for h, w in images), 3 * 2 * 2 * 2, device=zoo.device)
        inputs["image_grid_thw"] = torch.tensor([[1, *sides] for sides in images], device=zoo.device)
    return inputs


def test_patches_attend_within_their_own_image(zoo, kernels):
    compiled, eager = zoo.pair(build(zoo, "qwen3_vl").get_base_model().model.visual.blocks[0].attn)
    patches, angles = torch.randn(2, 70, 32, device=zoo.device)
    given = {"cu_seqlens": torch.tensor([0, 4, 5, 70], device=zoo.device, dtype=torch.int32)}
    given["position_embeddings"] = angles[:, :16].cos(), angles[:, :16].sin()
    torch.testing.assert_close(compiled(patches, **given), eager(patches, **given), rtol=1e-4, atol=1e-4)
    assert distfuse.explain(compiled).graphs[0].stages["lowered"].count(" = attention(") == 1
    zoo.assert_whole(compiled)


@pytest.mark.parametrize(("family", "attention"), [("qwen3_vl", "sdpa"), ("qwen2_5_vl", "eager"), ("gemma3", "sdpa")])
@pytest.mark.long
def test_new_images_compile_nothing_and_text_alone_shares_the_blocks_graphs(zoo, family, attention):
    compiled, eager = zoo.pair(build(zoo, family, attention))
    for length, *images in (20, (2, 4), (4, 4)), (24, (6, 4), (2, 2), (4, 2)):
        zoo.agree(compiled, eager, batch(zoo, family, length, *images))
    before, blocks = distfuse.explain(compiled).compilations, len(zoo.graphs(compiled, "DecoderLayer"))
    zoo.agree(compiled, eager, batch(zoo, family, 33, (4, 6), (2, 6), (4, 4), (6, 6)))
    assert distfuse.explain(compiled).compilations == before
    zoo.agree(compiled, eager, batch(zoo, family, 27))
    assert len(zoo.graphs(compiled, "DecoderLayer")) == blocks
    zoo.assert_whole(compiled)


@pytest.mark.long
def test_a_layer_that_loops_over_the_images_is_compiled_in_its_parts(zoo):
    compiled, eager = zoo.pair(build(zoo, "mistral3"))
    counts = []
    for length, *images in (20, (2, 4), (4, 4)), (24, (6, 4), (2, 2), (4, 2)), (33, (4, 6), (2, 6), (4, 4), (6, 6)):
        zoo.agree(compiled, eager, batch(zoo, "mistral3", length, *images))
        counts.append(distfuse.explain(compiled).compilations)
    assert counts[1] == counts[2] and zoo.graphs(compiled, "Linear")
    zoo.assert_whole(compiled)
