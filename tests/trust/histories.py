"""Random histories of a model's use, compiled and eager side by side: `python -m tests.trust.histories -h`.

What a compiled model remembers from step to step (guards passed, weights moved, CUDA graphs, masks) shows only here.
"""

import argparse
import copy
import random
import sys
import warnings
from dataclasses import dataclass, field

import peft
import pytest
import torch

import distfuse
from distfuse.compile.runtime import cuda_graph
from tests.replaying import allow_replays
from tests.support import llama, tokens


@dataclass
class User:
    """Each method is something that one does with a model. It gets a seed, and returns tensors to compare."""

    model: torch.nn.Module
    length: int = 12
    padded: bool = False
    use_cache: bool = False
    losses: list = field(default_factory=list)
    kept: list = field(default_factory=list)
    hooks: list = field(default_factory=list)

    def _run(self, seed, **options):
        batch = tokens(length=self.length, seed=seed, padded=self.padded)
        if self.padded:
            batch["attention_mask"][1, -1 - seed % 4 :] = 0
        return self.model(**batch, use_cache=self.use_cache, **options)

    def _gradients(self):
        return [p.grad for p in self.model.parameters() if p.grad is not None]

    def _block(self, seed):
        blocks = self.model.base_model.model.model.layers
        return blocks[seed % len(blocks)]

    def _settled(self):
        """Eager too forbids most changes while a loss waits for its backward."""
        while self.losses:
            self.losses.pop().backward()

    def step(self, seed):
        loss = self._run(seed).loss
        self._settled()
        loss.backward()
        gradients = [x.clone() for x in self._gradients()]
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        torch.optim.SGD(self.model.parameters(), 0.05).step()
        self.model.zero_grad()
        return [loss.detach(), *gradients]

    def steps(self, seed):
        return [x for n in range(3) for x in self.step(seed + n)]

    def accumulate(self, seed):
        self._run(seed).loss.backward()
        return [x.clone() for x in self._gradients()]

    def start(self, seed):
        self.losses.append(self._run(seed).loss)

    def go_back_twice(self, seed):
        loss = self._run(seed).loss
        loss.backward(retain_graph=True)
        self.losses.append(loss)

    def ask_for_some_gradients(self, seed):
        return torch.autograd.grad(
            self._run(seed).loss, [p for p in self._block(0).parameters() if p.requires_grad][:2]
        )

    def clear_in_place(self, _seed):
        self.model.zero_grad(set_to_none=False)

    def keep_gradients(self, seed):
        self.accumulate(seed)
        self.kept += self._gradients()[:3]
        self.model.zero_grad()

    def keep_results(self, seed):
        with torch.set_grad_enabled(seed % 2 == 0):
            output = self.model.base_model.model.model(tokens(length=self.length, seed=seed)["input_ids"])
        self.kept.append(output.last_hidden_state)

    def evaluate(self, seed):
        self.model.eval()
        with torch.no_grad():
            output = self._run(seed)
        self.model.train()
        return [output.loss, output.logits.clone()]

    def evaluate_without_adapters(self, seed):
        self._settled()
        with self.model.disable_adapter():
            return self.evaluate(seed)

    def change_length(self, seed):
        self.length = (12, 12, 17, 9)[seed % 4]

    def toggle_padding(self, _seed):
        self.padded = not self.padded

    def toggle_cache(self, _seed):
        self.use_cache = not self.use_cache

    def toggle_checkpoints(self, _seed):
        self._settled()
        if self.model.is_gradient_checkpointing:
            self.model.gradient_checkpointing_disable()
        else:
            self.model.gradient_checkpointing_enable({"use_reentrant": False})

    def toggle_hook(self, seed):
        self._settled()
        if self.hooks:
            self.hooks.pop().remove()
        else:
            self.hooks.append(self._block(seed).mlp.register_forward_hook(_halve))

    def toggle_frozen(self, seed):
        self._settled()
        weight = self._block(1 + seed % 2).post_attention_layernorm.weight
        weight.requires_grad_(not weight.requires_grad)

    def switch_adapter(self, seed):
        self._settled()
        self.model.set_adapter(("default", "other")[seed % 2])

    def merge_and_unmerge(self, seed):
        self._settled()
        self.model.merge_adapter()
        results = self.evaluate(seed)
        self.model.unmerge_adapter()
        return results

    def replace_data(self, seed):
        self._settled()
        for parameter in list(self._block(seed).parameters())[seed % 3 :: 3]:
            parameter.data = parameter.data * 0.9

    def replace_parameter(self, seed):
        self._settled()
        layer = self._block(seed).self_attn.k_proj.base_layer
        layer.weight = torch.nn.Parameter(layer.weight.flip(0), requires_grad=False)

    def load_weights(self, seed):
        self._settled()
        block = self._block(seed)
        block.load_state_dict({name: x * 1.05 for name, x in block.state_dict().items()})

    def convert_and_back(self, _seed):
        self._settled()
        self.model.double().float()

    def go_on_with_a_copy(self, _seed):
        self._settled()
        while self.hooks:
            self.hooks.pop().remove()
        self.model = copy.deepcopy(self.model)


def _halve(_module, _inputs, output):
    return output / 2


ACTIONS = [name for name in vars(User) if not name.startswith("_") and callable(getattr(User, name))]
# Each of these needs graphs of its own. A history takes few, so that it stays below the limit and gets to replay.
COSTLY = [name for name in ACTIONS if name.startswith(("toggle", "change", "switch", "merge", "evaluate_"))]


def make_model():
    model = llama()
    model.add_adapter("other", peft.LoraConfig(r=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    return model


def check(seed, length, costly=2, first=()):
    chance = random.Random(seed)
    chosen = [*(name for name in ACTIONS if name not in COSTLY), *chance.sample(COSTLY, costly), *["steps"] * 8]
    eager, compiled, done = User(make_model()), User(distfuse.jit(make_model(), strict=True)), []
    for name in ["steps", "steps", *first, *chance.choices(chosen, k=length), "step"]:
        done.append((name, chance.randrange(1000)))
        try:
            got, want = ([*(getattr(user, name)(done[-1][1]) or ()), *user.kept] for user in (compiled, eager))
            assert len(got) == len(want)
            for a, b in zip(got, want):
                assert (a - b).norm() <= 1e-3 * b.norm(), f"off by {float((a - b).norm() / b.norm()):.2g}"
        except Exception as error:
            error.add_note(f"History {seed}: {done}")
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="that of the first history")
    parser.add_argument("--length", type=int, default=40)
    options, patch, failures = parser.parse_args(), pytest.MonkeyPatch(), 0
    warnings.simplefilter("ignore")
    allow_replays(patch)
    patch.setattr(cuda_graph, "FEWEST_STEPS", 1)
    small = cuda_graph.MOST_BYTES_PER_STEP
    for seed in range(options.seed, options.seed + options.count):
        patch.setattr(cuda_graph, "MOST_BYTES_PER_STEP", 0 if seed % 2 else small)  # Every other one only launches.
        try:
            check(seed, options.length)
            print(f"History {seed}: agreed", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAILED {type(error).__name__}: {str(error)[:500]}", *getattr(error, "__notes__", ()), flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
