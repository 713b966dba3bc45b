"""Model families train as in eager PyTorch, with their default cache, in whole graphs that all blocks share."""

import pytest
import torch
import transformers

import distfuse
from tests.support import FEW_ADAPTERS, blocks_asking_dynamo

DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "gpt2", "gpt_neox"]


@pytest.mark.parametrize("family", [*DECODERS, "bert", "t5", "vit", "olmo2", "gpt_oss", "bloom", "mpt", "falcon"])
@pytest.mark.long(but=["gemma2", "bert"])
def test_a_family_trains_on_written_attention(zoo, family):
    compiled, eager = zoo.pair(zoo.build(family, "eager"))
    zoo.agree(compiled, eager, zoo.batch(family))
    blocks = zoo.graphs(compiled, ("Layer", "Block"))
    # T5's first block of each stack makes the position bias, which the others are given.
    assert len(blocks) == (4 if family == "t5" else 1)
    assert all("attention(" in block.stages["lowered"] for block in blocks), blocks[0].declined
    if family != "vit":
        assert any(
            "linear_cross_entropy(" in x for graph in distfuse.explain(compiled).graphs for x in graph.stages.values()
        )
    zoo.assert_whole(compiled)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "phi3", "gpt2", "gpt_neox", "bert", "vit"])
@pytest.mark.long(but=["gpt2"])
def test_a_family_trains_on_torchs_attention(zoo, family):
    """The other tests run the remaining families this way."""
    compiled, eager = zoo.pair(zoo.build(family, "sdpa"))
    zoo.agree(compiled, eager, zoo.batch(family))
    zoo.assert_whole(compiled)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.long
def test_left_padding_and_packing_keep_their_meaning_in_a_sliding_window(zoo, attention):
    compiled, eager = zoo.pair(zoo.build("mistral", attention, **FEW_ADAPTERS))
    # The first real token's label is scored from a row that sees no key.
    zoo.agree(compiled, eager, zoo.batch(padding="left"))
    plain = zoo.batch(padding=None) | {"use_cache": False}
    packed = plain | {"position_ids": torch.arange(6, device=zoo.device).repeat(2, 2)}
    zoo.agree(compiled, eager, packed)
    assert not torch.allclose(zoo.step(compiled, packed)[0], zoo.step(compiled, plain)[0])


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
@pytest.mark.long
def test_padding_is_skipped_under_a_soft_cap_and_with_trained_sinks(zoo, family):
    model = zoo.build(family, "eager", settings={"attn_logit_softcapping": 0.5}, **FEW_ADAPTERS)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad or name.endswith("sinks"))
    inputs = zoo.batch(rows=3, length=65)
    inputs["attention_mask"][1:, 12:], inputs["labels"][1:, 12:] = 0, -100
    zoo.agree(*zoo.pair(model), inputs)
    assert (distfuse.explain(model).declined, distfuse.explain(model).tokens_computed) == ([], 96)


@pytest.mark.long
def test_blocks_whose_masks_alternate_skip_their_guards(zoo, monkeypatch):
    guarded = blocks_asking_dynamo(monkeypatch)
    settings = {"num_hidden_layers": 5, "layer_types": (["sliding_attention", "full_attention"] * 3)[:5]}
    compiled, eager = zoo.pair(zoo.build("gemma3_text", settings=settings, **FEW_ADAPTERS))
    for seed in range(3):
        guarded.clear()
        zoo.agree(compiled, eager, zoo.batch(seed=seed))
    assert [block.self_attn.layer_idx for block in guarded] == [4]


@pytest.mark.long
def test_the_cache_of_a_training_step_is_right_and_differentiable(zoo):
    def second_half(model):
        inputs = zoo.batch(padding=None)
        first = model(input_ids=inputs["input_ids"][:, :7])
        rest = {name: tensor[:, 7:] for name, tensor in inputs.items()}
        return zoo.step(model, rest | {"past_key_values": first.past_key_values})

    compiled, eager = zoo.pair(zoo.build("llama", **FEW_ADAPTERS))
    torch.testing.assert_close(second_half(compiled), second_half(eager), rtol=1e-3, atol=1e-5)
    assert len(zoo.graphs(compiled, "Layer")) == 2


def test_a_block_that_wants_more_than_its_own_place_gets_the_real_cache():
    class Block(torch.nn.Module):
        def __init__(self, number):
            super().__init__()
            self.layer_idx, self.linear = number, torch.nn.Linear(4, 4)

        def forward(self, x, cache):
            assert isinstance(cache, transformers.DynamicCache)
            keys, _ = cache.update(self.linear(x), x, self.layer_idx)
            cache.note = keys.sum() + getattr(cache, "note", 0)
            cache.update(x, keys, self.layer_idx + 2)
            return cache.layers[self.layer_idx].keys * cache.get_seq_length() + cache.layers[0].values

    def run(blocks):
        x, cache = torch.ones(1, 1, 3, 4), transformers.DynamicCache()
        for block in blocks:
            x = block(x, cache)
        return x, cache.note, [(layer.keys, layer.values) for layer in cache.layers]

    blocks = torch.nn.ModuleList([Block(0), Block(1)])
    expected = run(blocks)
    torch.testing.assert_close(run(distfuse.jit(blocks, strict=True)), expected)
    assert distfuse.explain(blocks).fusions


@pytest.mark.parametrize("family", ["gemma3_text", "t5"])
@pytest.mark.long
def test_evaluating_and_generating_between_steps_soon_compile_nothing(zoo, family):
    compiled, eager = zoo.pair(zoo.build(family, **{"settings": {"num_layers": 1}} if family == "t5" else FEW_ADAPTERS))
    counts = []
    for length in (8, 9, 13, 11):
        inputs = zoo.batch(length=length, seed=length, padding="left")
        zoo.agree(compiled.train(), eager.train(), inputs)
        with torch.no_grad():
            torch.testing.assert_close(compiled.eval()(**inputs).loss, eager.eval()(**inputs).loss)
        del inputs["labels"]
        options = {"max_new_tokens": length - 4, "output_logits": True, "return_dict_in_generate": True}
        got, expected = (model.generate(**inputs, **options) for model in (compiled, eager))
        torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)
        counts.append(distfuse.explain(compiled).compilations)
    assert counts[1] == counts[-1] <= 24
    assert any("filled" in entry for entry in distfuse.explain(compiled).outside)
    zoo.assert_whole(compiled)
