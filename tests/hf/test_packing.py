"""Padding and shared prompts are not computed, and no program can tell."""

import copy
import gc
import random
import weakref

import pytest
import torch
import transformers

import distfuse
from distfuse.capture.log import LOG
from distfuse.capture.packing import second_pass
from distfuse.capture.step import Bindings
from tests.profiling.made_up import report
from tests.replaying import allow_replays
from tests.support import DEVICE, VOCABULARY, distance, gradients_of, llama, train_step

SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.1}


def lora(**options):
    return llama(layers=2, sizes={"hidden_size": 32}, target_modules=["q_proj", "v_proj"], **options)


@pytest.fixture(scope="module")
def compiled():
    return distfuse.jit(lora(), strict=True)


@pytest.fixture
def pair(compiled):
    """The compiled one keeps its graphs from test to test, and nothing else."""
    eager = lora()
    compiled.load_state_dict(eager.state_dict())
    compiled.zero_grad()
    compiled.base_model.model.forward._bindings = Bindings()
    vars(compiled)[LOG].declined.clear()
    return compiled, eager


def chats(*lengths, left=False, seed=0):
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if left else real
    batch = {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}
    return {name: x.to(DEVICE) for name, x in batch.items()}


def random_chats(seed):
    """Either side padded, with holes, unscored stretches, scored padding and shared prompts."""
    rng = random.Random(seed)
    length = rng.randint(60, 130)
    batch = chats(
        length, *(rng.randint(1, length - 1) for _ in range(rng.randint(2, 4))), left=seed % 3 == 0, seed=seed
    )
    for row in range(len(batch["labels"])):
        start, end = sorted(rng.sample(range(length), 2))
        change = rng.choice(["hole", "prompt", "tail", "scored", "shared", "shared"])
        if change == "hole":
            batch["attention_mask"][row, start:end:3] = 0
        elif change == "scored":
            batch["labels"][row, end] = 5
        elif change == "shared":
            for name in ("input_ids", "attention_mask"):
                batch[name][row, : max(end, 40)] = batch[name][0, : max(end, 40)]
        else:
            batch["labels"][row, slice(end) if change == "prompt" else slice(start + 2, None)] = -100
    batch["attention_mask"][-1, -1] = 0
    return batch


def computed_by(model, function):
    before = distfuse.explain(model).tokens_computed
    function()
    return distfuse.explain(model).tokens_computed - before


def assert_trains_alike(model, eager, batch, tolerance=1e-4):
    """Gives how many tokens were computed."""
    before = distfuse.explain(model).tokens_computed
    (loss, got), (want_loss, want) = (train_step(each, batch) for each in (model, eager))
    torch.testing.assert_close(loss, want_loss, rtol=tolerance, atol=1e-5)
    assert distance(got, want) < tolerance
    return distfuse.explain(model).tokens_computed - before


def notes(model):
    return " ".join(distfuse.explain(model).declined)


def test_random_batches_train_as_in_eager(pair):
    batches = [random_chats(seed) for seed in range(24)]
    computed = sum(assert_trains_alike(*pair, batch) for batch in batches)
    assert computed < 0.85 * sum(batch["labels"].numel() for batch in batches)
    assert not notes(pair[0])


def test_padding_unscored_tails_and_repeated_prompts_are_not_computed(pair):
    batch = chats(130, 100, 100, 33)
    assert assert_trains_alike(*pair, batch) == 384  # 129 + 99 + 99 + 32, rounded up.
    batch["labels"][0, 66:] = -100
    assert assert_trains_alike(*pair, batch) == 320
    batch["input_ids"][2, :70] = batch["input_ids"][1, :70]
    assert assert_trains_alike(*pair, batch) == 256
    assert "tokens came in" in str(distfuse.explain(pair[0]))


def test_a_profile_counts_the_tokens_of_its_own_steps(pair, tmp_path, capsys):
    train_step(pair[0], batch := chats(100, 9, 31))
    with distfuse.profile(tmp_path) as profile:
        for _ in range(2):
            train_step(pair[0], batch)
            profile.step()
    (rank,) = report(capsys, tmp_path, "--json")["ranks"]
    assert (rank["tokens_given"], rank["tokens_computed"]) == (300, 160)
    assert "gets 300 tokens and computes 160" in report(capsys, tmp_path)


def test_a_change_to_a_block_is_followed_however_long_the_step_has_been_bound(pair, monkeypatch):
    for step in range(9):
        for each in pair * (step == 7):
            monkeypatch.setattr(each.base_model.model.model.layers[1].self_attn, "scaling", 1.0)
        assert assert_trains_alike(*pair, chats(100 + step, 9, 20)) < 200


def test_changing_lengths_replay_a_few_cuda_graphs(pair, monkeypatch):
    replayed, rng = allow_replays(monkeypatch), random.Random(0)
    for step in range(30):
        replayed[:] = replayed * (step > 5)
        before = len(replayed)
        assert_trains_alike(*pair, chats(rng.randint(70, 90), rng.randint(5, 60), 3 + step, seed=step))
        assert step <= 5 or len(replayed) == before + 2
    assert 2 < len(set(replayed)) <= 24
    assert_trains_alike(*pair, chats(300, 290, 280))  # Beyond all that were captured.
    batches = chats(80, 20, 7), chats(75, 3, 60)
    for each in pair:  # Two calls in flight.
        each.zero_grad()
        sum(each(**batch).loss for batch in batches).backward()
    assert distance(*map(gradients_of, pair)) < 1e-4


def test_logits_that_are_read_are_eagers_everywhere_even_after_the_optimizer_has_stepped(pair):
    batch, logits = chats(100, 9, 31), []
    for each in pair:
        optimizer = torch.optim.AdamW([x for x in each.parameters() if x.requires_grad], lr=0.1, fused=True)
        outputs = each(**batch)
        outputs.loss.backward()
        optimizer.step()
        logits.append(outputs.logits + 0)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert "its logits are read" in notes(pair[0])
    assert computed_by(pair[0], lambda: train_step(pair[0], batch)) == 300


@pytest.mark.long
def test_logits_are_those_from_before_the_update_if_only_the_code_after_the_blocks_is_trained():
    eager, logits = llama(layers=2, lora=False, sizes={"hidden_size": 32}).requires_grad_(False), []
    eager.model.norm.requires_grad_()
    for each in (eager, model := distfuse.jit(copy.deepcopy(eager))):
        outputs = each(**chats(100, 9, 31))
        outputs.loss.backward()
        each.model.norm.weight.data.mul_(2)
        logits.append(outputs.logits + 0)
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
    assert distfuse.explain(model).tokens_computed == 160


@pytest.mark.long
def test_a_second_pass_under_autocast_may_differ_by_the_rounding_of_half_precision(pair):
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs, want = (each(**chats(100, 9, 31)) for each in pair)
    # A CPU rounds both passes alike, and a GPU does not.
    pair[0].base_model.model.model.layers[0].mlp.down_proj.weight.data.mul_(1.06)
    assert distance(outputs.logits + 0, want.logits) < 0.05
    assert "its logits are read" in notes(pair[0])


def test_a_second_loss_on_the_logits_has_gradients_at_padding_too(pair):
    for each in pair:
        outputs = each(**chats(100, 9, 31))
        (outputs.loss + outputs.logits.square().mean()).backward()
    assert distance(*map(gradients_of, pair)) < 1e-4
    assert "its logits are read" in notes(pair[0])


@pytest.mark.parametrize("through_data", [False, True])
def test_logits_cannot_be_read_once_a_frozen_weight_has_changed(pair, through_data):
    outputs, weight = pair[0](**chats(100, 9, 31)), pair[0].base_model.model.model.layers[0].mlp.down_proj.weight
    (weight.data if through_data else weight).mul_(-3)
    with pytest.raises(RuntimeError, match="padding='compute'"):
        outputs.logits + 0


def test_a_kept_loss_does_not_keep_what_a_second_pass_would_need(pair, no_collector):
    outputs = pair[0](**chats(100, 9, 31))
    gc.collect()
    loss, waiting = outputs.loss, [weakref.ref(x) for x in second_pass._waiting]
    del outputs
    assert waiting
    assert loss.requires_grad and not any(x() for x in waiting)


def test_a_cache_that_is_read_is_eagers_everywhere(pair):
    batch = chats(100, 9, 31) | {"use_cache": True}
    assert assert_trains_alike(*pair, batch) == 160
    caches = [each(**batch).past_key_values for each in pair]
    for each, cache in zip(pair, caches):
        each.zero_grad()
        cache.layers[1].keys.square().sum().backward()
    assert type(caches[0]) is type(caches[1])
    for got, want in zip(*(cache.layers for cache in caches)):
        torch.testing.assert_close((got.keys, got.values), (want.keys, want.values), rtol=1e-4, atol=1e-4)
    first = [each.base_model.model.model.layers[0].self_attn.v_proj.lora_A.default.weight.grad for each in pair]
    assert distance(*first) < 1e-4
    assert "cache is read" in notes(pair[0])


def test_skip_gives_zeros_at_padding_and_eagers_values_elsewhere():
    model, eager = distfuse.jit(lora(), padding="skip"), lora()
    for batch, computed in ((chats(100, 9, 31, left=True), 160), (chats(20, 9, 3), 60)):
        del batch["labels"]
        real, before = batch["attention_mask"].bool()[..., None], distfuse.explain(model).tokens_computed
        got, want = model(**batch).logits, eager(**batch).logits * real
        torch.testing.assert_close(got + 0, want, rtol=1e-4, atol=1e-4)
        assert distfuse.explain(model).tokens_computed - before == computed
        for logits in (got, want):
            logits.square().mean().backward()
        assert distance(gradients_of(model), gradients_of(eager)) < 1e-4


@pytest.mark.long
def test_skip_packs_hidden_states_without_gradients():
    model, eager, batch = distfuse.jit(lora(), padding="skip"), lora(), chats(100, 9, 31)
    del batch["labels"]
    with torch.no_grad():
        got, want = (each.base_model.model.model(**batch).last_hidden_state for each in (model, eager))
    torch.testing.assert_close(got, want * batch["attention_mask"][..., None], rtol=1e-4, atol=1e-4)
    assert distfuse.explain(model).tokens_computed == 160


@pytest.mark.long
def test_a_classifier_of_tokens_is_packed_only_under_skip_and_its_scored_padding_is_computed():
    config = transformers.LlamaConfig(use_cache=False, classifier_dropout=0.0, **SMALL)
    eager, batch = transformers.LlamaForTokenClassification(config).to(DEVICE), chats(100, 9, 31)
    batch["labels"].clamp_(max=1)[1, 70] = 0
    auto, skip = (distfuse.jit(copy.deepcopy(eager), padding=x) for x in ("auto", "skip"))
    assert [assert_trains_alike(model, eager, batch) for model in (auto, skip)] == [300, 160]
    assert "pass padding='skip'" in notes(auto)


@pytest.mark.long
def test_a_head_with_an_adapter_is_packed():
    eager, model = (llama(layers=2, sizes={"hidden_size": 32}, target_modules=["q_proj", "lm_head"]) for _ in range(2))
    batch = chats(100, 9, 31, left=True)
    assert assert_trains_alike(distfuse.jit(model), eager, batch) == 160
    torch.testing.assert_close(model(**batch).logits + 0, eager(**batch).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_equal_rows_of_trained_embeddings_each_get_their_own_gradient(pair):
    batch, found = chats(100, 100, 9), []
    embeddings = pair[1].get_input_embeddings()(batch.pop("input_ids")[[0, 0, 2]])
    for each in pair:
        found.append(torch.nn.Parameter(embeddings.clone()))
        each(inputs_embeds=found[-1], **batch).loss.backward()
    assert distance(*(x.grad for x in found)) < 1e-4


@pytest.mark.long
def test_packing_resumes_once_a_hook_in_a_block_is_removed():
    model, seen, batch = distfuse.jit(lora()), [], chats(100, 9, 31)
    with model.base_model.model.model.layers[1].mlp.register_forward_hook(lambda *given: seen.append(given[2].shape)):
        assert computed_by(model, lambda: train_step(model, batch)) == 300
    assert seen == [(3, 100, 32)]
    assert [computed_by(model, lambda: train_step(model, batch)) for _ in range(5)][-1] == 160


def test_an_unknown_padding_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"'Skip'.*'auto'.*'skip'.*'compute'"):
        distfuse.jit(torch.nn.Linear(2, 2), padding="Skip")
    with pytest.raises(ValueError, match="needs a model"):
        distfuse.jit(torch.sin, padding="skip")


@pytest.mark.long(but=["checkpointing"])
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
def test_dropout_hides_what_it_would_in_the_padded_batch_and_keeps_prefixes_apart(checkpointing):
    models, batch = [distfuse.jit(lora(lora_dropout=0.3), padding=x) for x in ("auto", "compute")], chats(100, 60, 9)
    batch["input_ids"][1, :50] = batch["input_ids"][0, :50]
    found = []
    for model in models:
        if checkpointing:
            model.gradient_checkpointing_enable()
        torch.manual_seed(1)
        outputs = model(**batch)
        outputs.loss.backward()
        found.append((outputs.loss, gradients_of(model), outputs.logits + 0, torch.rand(3, device=DEVICE)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert [distfuse.explain(model).tokens_computed for model in models] == [192, 300]
    assert "dropout is on" in notes(models[0])


ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": ROUTED | {"num_experts": 4},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v2": ROUTED
    | {"n_routed_experts": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 16},
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.5},
    "llama": {"attn_implementation": "eager"},
}


@pytest.mark.long(but=["qwen3_moe"])
@pytest.mark.parametrize("family", FAMILIES)
def test_windows_experts_and_written_attention_are_packed_with_all_weights_trained(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, use_cache=False, **SMALL | FAMILIES[family])
    eager = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()
    model, batch = distfuse.jit(copy.deepcopy(eager), strict=True), chats(100, 60, 9)
    batch["input_ids"][1, :50] = batch["input_ids"][0, :50]
    assert assert_trains_alike(model, eager, batch) == 128, notes(model)


@pytest.mark.long
def test_a_routers_balancing_loss_counts_all_tokens():
    settings = SMALL | FAMILIES["mixtral"] | {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    eager = transformers.MixtralForCausalLM(transformers.MixtralConfig(use_cache=False, **settings)).to(DEVICE)
    model = distfuse.jit(copy.deepcopy(eager))
    assert assert_trains_alike(model, eager, chats(100, 60, 9)) == 300
    assert "padding is computed" in notes(model)


@pytest.mark.long
def test_rows_that_are_packed_already_keep_their_sequences_apart(pair):
    batch = chats(150, 150)
    del batch["attention_mask"]
    batch["position_ids"] = torch.cat([torch.arange(n, device=DEVICE) for n in (40, 70, 40)]).expand(2, -1)
    batch["labels"][:, 41:111] = -100
    assert assert_trains_alike(*pair, batch) == 160


@pytest.mark.skipif(DEVICE == "cpu", reason="half precision has attention kernels of its own on a GPU")
def test_half_precision_is_as_close_to_float32_as_eagers():
    exact, eager, model = lora(), lora().bfloat16(), distfuse.jit(lora().bfloat16(), strict=True)
    for seed in range(12):
        want, theirs, ours = (train_step(each, random_chats(seed))[1] for each in (exact, eager, model))
        assert distance(ours, want) < 1.5 * distance(theirs, want), seed
    assert distfuse.explain(model).tokens_computed < distfuse.explain(model).tokens_given
