"""Decides for each batch whether to pack it, and runs the step if so."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distfuse.capture.binding import Shelf
from distfuse.capture.budget.planner import current_planner
from distfuse.capture.invoking import random_state
from distfuse.capture.packing.blocks import PackedBinding, PackedBlocks
from distfuse.capture.packing.chain import Chain, Stack
from distfuse.capture.packing.layout import Layout
from distfuse.capture.packing.peers import ALONE, Peers
from distfuse.capture.packing.postponing import postponed
from distfuse.capture.packing.survey import Batch, survey_batch
from distfuse.capture.step_graph import Declined
from distfuse.compile.errors import CompileError
from distfuse.compile.library.loss import known_labels
from distfuse.compile.passes.packing import UNIT
from distfuse.compile.passes.tokenwise import NotTokenwise
from distfuse.compile.runtime import cuda_graph
from distfuse.internals.distributed_api import labelled
from distfuse.kernels.mask_tiles import SPAN_ROWS

if TYPE_CHECKING:
    from distfuse.capture.step import Step

FEWEST_TOKENS = 128  # In a batch.
LEAST_SAVING, LEAST_SHARE = 64, 1 / 8
MOST_TOKENS = 2**16  # In a packed row, whose lists of tiles grow with the square.
MOST_WAITS = 256
STEADY = 8  # Sizes that come so often in a row no longer count as changing.
HOST_BOUND = 2**32  # Below this many tokens times the square of their width, launches outlast kernels.
COMPUTED = "padding is computed, as "
NOT_ONLY_A_LOSS = "its outputs may be read there: for a loss that ignores padding, pass padding='skip' to distfuse.jit"
CACHE_UNDER_EP = "ep cannot fill its key-value cache later: pass use_cache=False, and padding='skip' to distfuse.jit"


@dataclass
class Request:
    """One call of a model. Outputs need be right only where `kept` is not 0, if that is given.

    A step that has `looked` at the batch says how many tokens it `skipped`. If it leaves a `fill_cache`, its key-value
    cache is blank until that is called.
    """

    padded: bool = False
    kept: Tensor | None = None
    peers: Peers = ALONE
    wholes: Sequence[Tensor] = ()  # The parameters that tp has split.
    packs: bool = True
    postpones: bool = True  # Not under ep, where one rank alone cannot make a second pass.
    looked: bool = False
    skipped: int = 0
    fill_cache: Callable[[], None] | None = None


@dataclass
class _History:
    """Of one step graph. What keeps its blocks from being packed may go away, so it is `barred` for some calls."""

    refusals: int = 0
    barred: int = 0
    shares: bool = True
    fruitless: int = 0
    waits: int = 0


@dataclass(frozen=True)
class _Ran:
    """The stack's result in the batch's shape. `rewind` takes the generators back to before it."""

    packed: PackedBlocks
    hidden: Tensor
    tokens: int
    rewind: Callable[[], object]


class Packer:
    """For one model in one mode of gradients."""

    def __init__(self) -> None:
        self.shelf = Shelf[PackedBinding]()
        self._histories: weakref.WeakKeyDictionary[Step | Packer, _History] = weakref.WeakKeyDictionary()
        self._sizes, self._changes, self._repeats, self._has_packed = (0, 0), -1, 0, False
        self._read = set[str]()  # Which postponed outputs somebody has come back for.

    def run(self, step: Step, args: Sequence[Any], request: Request) -> Sequence[Any] | None:
        """The step's outputs, or None if it is to run as it is."""
        if not request.packs:
            return None
        # One of the peers may have traced its step anew.
        request.looked, history = True, self._histories.setdefault(self if request.peers else step, _History())
        history.barred -= 1
        if step.log.padding == "compute" or history.barred >= 0:
            return None
        if isinstance(chain := step.chain, str):
            step.log.declined.update({COMPUTED + chain: None} if request.padded else {})
            return None
        rows, length = chain.batch_of(args)
        anyway = self._packs_anyway(chain, rows, length)
        if rows * length < FEWEST_TOKENS or length == 1 or (chain.cached and not self._may_postpone("cache")):
            return None
        if chain.cached and not request.postpones:
            step.log.declined.update({COMPUTED + CACHE_UNDER_EP: None} if request.padded else {})
            return None
        if history.waits and not anyway:
            history.waits -= 1
            return None
        rewind = random_state(args)
        try:
            outputs = self._try(step, chain, args, request, history, anyway)
        except (Declined, NotTokenwise, CompileError) as reason:
            history.refusals += 1
            outputs, history.barred = None, 4**history.refusals
            step.log.declined[f"{COMPUTED}its blocks cannot be packed: {reason}"] = None
        history.fruitless = 0 if outputs is not None else history.fruitless + 1
        if outputs is None:
            rewind()
            # A look makes the host wait for the GPU, so batches with nothing to skip get ever fewer.
            backs_off = history.fruitless > 2 and chain.device.type == "cuda"
            history.waits = min(4 ** min(history.fruitless - 2, 8) - 1, MOST_WAITS) if backs_off else 0
        return outputs

    def _may_postpone(self, output: str) -> bool:
        """Without gradients, outputs are mostly there to be read."""
        return torch.is_grad_enabled() and output not in self._read

    def _packs_anyway(self, chain: Chain, rows: int, length: int) -> bool:
        """While sizes change, one packed graph saves compiling a padded one, and can replay where that could not."""
        self._repeats = self._repeats + 1 if (rows, length) == self._sizes else 0
        self._sizes, self._changes = (
            (rows, length),
            0 if self._repeats >= STEADY else self._changes + (not self._repeats),
        )
        if self._changes and self._has_packed and all(chain.stack.masks):
            return True
        is_small = rows * length * chain.width**2 <= HOST_BOUND
        return self._changes > 2 and is_small and cuda_graph.is_on_default_stream(chain.device)

    def _try(
        self, step: Step, chain: Chain, args: Sequence[Any], request: Request, history: _History, anyway: bool
    ) -> Sequence[Any] | None:
        if request.peers.holds_for_any("logits" in self._read, chain.device) and "logits" not in self._read:
            _note_need(self._read, step, "another rank of cp has read its logits")
        values = [*args, *chain.front.forward(step.call_part, *args)]
        inputs = [values[n] for n in chain.inputs]
        postpones = (
            request.postpones and self._may_postpone("logits") and chain.scores and not chain.scores.returns_more
        )
        scores = chain.scores if request.kept is not None or postpones else None
        if request.padded and request.kept is None and any(chain.stack.masks) and not postpones:
            step.log.declined.update({COMPUTED + NOT_ONLY_A_LOSS: None} if self._may_postpone("logits") else {})
        batch = survey_batch(chain.stack, inputs, args, scores, chain.keys if history.shares else (), request.kept)
        if isinstance(batch, str):
            step.log.declined[COMPUTED + batch] = None
            return None
        if (ran := self._run_stack(step, chain.stack, args, inputs, batch, history, anyway, request.peers)) is None:
            return None
        with known_labels(batch.labels[0] if len(batch.labels) == 1 else None):
            results = chain.back.forward(step.call_part, *values, ran.hidden)
        results = step.graph.with_shared_loss(args, results)
        step.has_run()
        self._has_packed, request.skipped = True, batch.live.size - ran.tokens
        hiddens = scores.hiddens if scores and not (batch.gives_zeros or batch.live.all()) else ()
        on_need = functools.partial(_note_need, self._read, step)
        outputs, request.fill_cache = postponed(
            step,
            chain,
            ran.packed,
            args,
            values,
            results,
            hiddens,
            ran.hidden,
            batch.live,
            ran.rewind,
            on_need,
            request.wholes,
        )
        return outputs

    def _run_stack(
        self,
        step: Step,
        stack: Stack,
        args: Sequence[Any],
        inputs: list[Any],
        batch: Batch,
        history: _History,
        anyway: bool,
        peers: Peers,
    ) -> _Ran | None:
        layout, (rows, length) = Layout.of(batch.live, batch.keys), batch.live.shape
        most = rows * length - (0 if anyway else max(LEAST_SAVING, LEAST_SHARE * rows * length))
        if not 0 < layout.tokens <= most:
            return None
        key = [token.owner for token in step.tokens(args)]
        trusted = found if (found := self.shelf.trusted(key)) and found.packed.fits(stack, inputs) else None
        binding = trusted or self.shelf.find(key, lambda each: each.packed.fits(stack, inputs) and each.holds(inputs))
        units = peers.units(layout.tokens)
        packed = binding.packed if binding else PackedBlocks(stack, [x() for x in key], inputs, units, peers)
        if layout.owner is not None and (reason := _why_apart(packed, inputs, layout)):
            history.shares, layout = False, Layout.of(batch.live)
            step.log.declined[f"equal prefixes are computed apart, as {reason}"] = None
        # Where attention has no kernel that skips tiles, its work grows with the square of the packed row.
        if layout.tokens > (MOST_TOKENS if packed.skips_tiles else max(2 * rows**0.5 * length, 2048)):
            step.log.declined[f"{COMPUTED}a batch has too many tokens for one row"] = None
            return None
        if layout.tokens > most:
            return None
        with labelled(f"a packed row of {layout.tokens} tokens") if peers else contextlib.nullcontext():
            ran = self._launch(packed, binding, inputs, batch, layout)
        with self.shelf.lock:
            failed = trusted and not trusted.holds(inputs, tensors_are_checked=True)
        if trusted and failed:
            trusted.streak = 0
            ran.rewind()
            del ran
            return self._run_stack(step, stack, args, inputs, batch, history, anyway, peers)
        if not binding and self.shelf.is_time_to_bind():
            self.shelf.add(key, step, lambda: PackedBinding(packed, [x() for x in key], inputs))
        return ran

    def _launch(
        self, packed: PackedBlocks, binding: PackedBinding | None, inputs: list[Any], batch: Batch, layout: Layout
    ) -> _Ran:
        given, places, peers = inputs[0], layout.live.size, packed.peers
        units = peers.units(layout.tokens)

        def example(units: int) -> list[Any]:
            size = (2 + SPAN_ROWS * len(batch.sights)) * peers.tokens(units)
            return packed.arguments(inputs, given.new_zeros(size, dtype=torch.int32), units)

        run: Callable[..., Sequence[Tensor]] = binding.replayer if binding else packed.function
        if binding:
            binding.count_run()
            binding.streak *= not packed.talks  # One rank alone cannot run again, so each asks its guard first.
        if (planner := current_planner()) and not planner.keeps_all(given, [(x, [units]) for x in packed.graphs]):
            run = functools.partial(packed.within_budget, planner)
            if binding:
                binding.replayer.drop()
        elif binding:
            units = binding.replayer.rung_for(units, None if self._changes else peers.units(places), example)
        table = torch.from_numpy(layout.table(batch.sights, peers.tokens(units))).to(given.device, non_blocking=True)
        dead = (
            torch.from_numpy(~layout.live[..., None]).to(given.device, non_blocking=True) if batch.gives_zeros else None
        )
        rewind = random_state([given])
        (row,) = run(*packed.arguments(inputs, table, units))
        hidden = peers.joined(row).squeeze(0).index_select(0, table[-places:]).view(given.shape)
        return _Ran(packed, hidden if dead is None else hidden.masked_fill(dead, 0), units * UNIT, rewind)


def _why_apart(packed: PackedBlocks, inputs: Sequence[Any], layout: Layout) -> str:
    if packed.has_dropout:
        return "dropout is on"
    if packed.has_recurrence:
        return "a recurrence needs each row's tokens side by side"
    alike = packed.are_alike(inputs, torch.from_numpy(layout.owners()).to(packed.device))
    return "" if alike else "equal tokens come to the blocks with different values"


def _note_need(read: set[str], step: Step, reason: str) -> None:
    read.update([word for word in ("logits", "cache") if word in reason] or ["logits", "cache"])
    step.log.declined[f"{COMPUTED}{reason}. That cost one second pass"] = None
