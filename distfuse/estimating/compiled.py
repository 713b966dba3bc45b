"""A compiled step on any mesh. Each kind of block is planned once, whole, and its buffers and work are then divided."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from distfuse.capture.budget.planner import KEEP, POLICIES, Cost, Planner, Policy, Surroundings, cost_of
from distfuse.capture.budget.sizes import BudgetError
from distfuse.capture.convention import Lowered
from distfuse.compile.extents import hint
from distfuse.compile.ir import Value
from distfuse.compile.partition import Saving, checkpointed
from distfuse.compile.pipeline import Program, compile_graph
from distfuse.compile.target import Target
from distfuse.hf.budget import GATHERED_BLOCKS, at_the_head
from distfuse.hf.sharding.dry_run import Estimate, Traffic
from distfuse.hf.sharding.imagined import Holdings, ImaginedModel
from distfuse.profiling.describing import costs

HOST_MEMORY = 128 * 2**30  # That a rank may pin.
THINNEST = 128  # Narrower buffers are adapters' and statistics, which tp leaves whole.
# ep takes no budget, so it either keeps all or has transformers' checkpoints.
_CHECKPOINT = Policy(Saving.INPUTS, False, "keep their input, by gradient_checkpointing_enable()")


@dataclass(frozen=True)
class Forecast:
    """With a rank's work: the FLOPs of its libraries' products, and the bytes that its other kernels move."""

    estimate: Estimate
    policies: list[Policy]
    flops: float
    moved: float


class _Block:
    """One kind, planned for the whole batch on one rank."""

    def __init__(self, lowered: Lowered, sizes: tuple[int, ...], hidden: Tensor, window: float) -> None:
        self._lowered, self._sizes, self._hidden, self._window = lowered, sizes, hidden, window
        values = lowered.graph.values
        attentions = [x for x in values if x.op == "attention"]
        self.attended = sum(x.args[0].nbytes // hint(x.args[0].shape[3]) * hint(x.args[2].shape[3]) for x in attentions)
        self.exchanged = sum(operand.nbytes for x in attentions for operand in x.args[:3])
        self._routed_rows = max((hint(x.shape[0]) for x in values if x.op == "item" and self._is_routed(x)), default=0)
        self.routed = self._routed_rows * hidden.shape[-1] * hidden.itemsize
        self.program, self._work = functools.cache(self._plan), functools.cache(self._count_work)

    @staticmethod
    def _is_routed(value: Value) -> bool:
        return value.args[0].op == "grouped_matmul"

    def _plan(self, saving: Saving) -> Program:
        joint = checkpointed(self._lowered.graph, saving)
        return compile_graph(joint, Target("reference", chunks=saving.chunks), self._lowered.forward_outputs)[0]

    def _split_share(self, values: Iterable[Value]) -> float:
        """Of their bytes. tp leaves whole what is as wide as the hidden states, what is thin, and what is routed."""
        totals = Counter[bool]()
        for x in (x for x in values if len(x.types) == 1 and x.rank and x.attrs.get("role", "data") == "data"):
            width = hint(x.shape[-1])
            is_whole = x.rank < 4 and (width == self._hidden.shape[-1] or width < THINNEST)
            totals[not is_whole and hint(x.shape[0]) != self._routed_rows] += x.nbytes
        return totals[True] / max(totals.total(), 1)

    def cost(self, sizes: Mapping[str, int], policy: Policy) -> Cost:
        (ep, cp, tp), hidden = (sizes.get(axis, 1) for axis in ("ep", "cp", "tp")), self._hidden.nbytes
        if policy is _CHECKPOINT:
            kept = self.cost(sizes, KEEP)
            return Cost(hidden // cp, 0, kept.held + kept.passing)
        program = self.program(policy.saving)
        whole = cost_of(program, self._sizes)
        saved = program.forward.schedule.graph.outputs
        steps = program.backward.schedule.steps if program.backward else ()
        made = (x for step in steps for x in ([step] if isinstance(step, Value) else step[0].written))
        held, passing = (
            size * (1 - self._split_share(values) * (1 - 1 / tp))
            for size, values in ((whole.held, saved), (whole.passing, made))
        )
        # What a collective gave is never recomputed, such as the rows that ep has sent here.
        recomputes = policy.saving is not Saving.ALL
        held += hidden * (tp > 1 and recomputes) + self.routed * (ep > 1)
        held += (self.attended + self.exchanged * recomputes) / tp * (cp > 1)
        return Cost(int(held / cp), 0, int(passing / cp)).under(policy)

    def work(self, sizes: Mapping[str, int], policy: Policy) -> tuple[float, float]:
        cp, tp = sizes.get("cp", 1), sizes.get("tp", 1)
        split_flops, whole_flops, split_bytes, whole_bytes = self._work(policy.saving)
        return (split_flops / tp + whole_flops) / cp, (split_bytes / tp + whole_bytes) / cp

    def _count_work(self, saving: Saving) -> tuple[float, float, float, float]:
        """FLOPs and then bytes, each as the part that tp splits and the rest."""
        program, totals = self.program(saving), [0.0] * 4
        for schedule in (plan.schedule for plan in (program.forward, program.backward) if plan):
            for step, (moved, flops) in zip(schedule.steps, costs(schedule, self._sizes)):
                if isinstance(step, Value):
                    masked = step.op.startswith("attention") and not step.attrs["options"]["causal"]
                    totals[step.op.startswith("grouped")] += flops * (min(self._window, 0.5) if masked else 1)
                else:
                    share = self._split_share(x for fusion in step for x in (*fusion.reads, *fusion.written))
                    totals[2], totals[3] = totals[2] + moved * share, totals[3] + moved * (1 - share)
        return totals[0], totals[1], totals[2], totals[3]


class CompiledStep:
    """`inputs` are one rank's. Only their shapes and dtypes count."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Mapping[str, Tensor],
        plan: Mapping[str, str] | None = None,
        quantization: object = None,
    ) -> None:
        self._model = ImaginedModel(model, inputs, plan, quantization)
        self._hidden = self._model.hidden
        window = self._model.window / self._hidden.shape[1]
        graphs = {(id(lowered), sizes): lowered for lowered, sizes in self._model.graphs}
        kinds = {key: _Block(lowered, key[1], self._hidden, window) for key, lowered in graphs.items()}
        self._blocks = [kinds[id(lowered), sizes] for lowered, sizes in self._model.graphs]

    def on(self, sizes: Mapping[str, int], budget: int, rank: int = 0) -> Forecast:
        """Raises `ValueError` for a mesh that the model cannot take, and `BudgetError` if it does not fit."""
        held, (ep, cp, tp) = self._model.holdings(sizes), (sizes.get(axis, 1) for axis in ("ep", "cp", "tp"))
        hidden, heads = self._hidden, self._model.heads
        lasting = {"weights": held.weights, "gradients": held.trained, "the optimizer": 2 * held.trained}
        lasting["other tensors"] = hidden.nbytes + self._model.given
        lasting["gathered weights"] = GATHERED_BLOCKS * held.largest_block * (sizes.get("fsdp", 1) > 1)
        around = Surroundings(lasting, max(at_the_head(heads, hidden), held.trained), HOST_MEMORY)
        asking = {block: functools.cache(functools.partial(block.cost, sizes)) for block in self._blocks}

        def plan(among: Sequence[Policy]) -> tuple[Planner, list[Policy], int]:
            planner = Planner(budget, [object() for _ in self._blocks], lambda _: around)
            return planner, *planner.plan(hidden, [asking[block] for block in self._blocks], among)

        try:
            planner, policies, peak = plan([KEEP] if ep > 1 else POLICIES)
        except BudgetError:
            if ep == 1:
                raise
            planner, policies, peak = plan([_CHECKPOINT])
        working, state = peak - held.weights - 2 * held.trained, 2 * held.trained
        traffic, lines = self._traffic(sizes, held, policies), tuple(planner.describe())
        estimate = Estimate(dict(sizes), rank, held.weights, held.trained, state, working, traffic, lines)
        flops, moved = map(sum, zip(*(block.work(sizes, policy) for block, policy in zip(self._blocks, policies))))
        # A head makes the logits and their input's gradient. Under tp it makes the logits twice.
        passes = sum(x.numel() * (2 + x.requires_grad + (tp > 1)) for x in heads)
        return Forecast(estimate, policies, flops + 2 * passes * math.prod(hidden.shape[:2]) / (cp * tp), moved)

    def _traffic(self, sizes: Mapping[str, int], held: Holdings, policies: list[Policy]) -> tuple[Traffic, ...]:
        """The large collectives only."""
        (cp, tp), hidden, count = (sizes.get(axis, 1) for axis in ("cp", "tp")), self._hidden.nbytes, len(policies)
        passes = [2 + (policy is _CHECKPOINT) for policy in policies]
        routing = [(n, block.routed) for n, block in zip(passes, self._blocks) if block.routed]
        sums = sum(passes) * held.sums // count
        exchanged = sum(n * (block.exchanged + block.attended) for n, block in zip(passes, self._blocks))
        fsdp, shared = sizes.get("fsdp", 1), held.trained - held.trained_experts
        found = [
            Traffic("dp", "all_reduce", 1, held.trained),
            Traffic("fsdp", "all_gather", 2 * count + 1, 2 * held.in_blocks + held.in_root),
            Traffic("fsdp", "reduce_scatter", count, held.trained * fsdp),
            Traffic("ep", "all_to_all", sum(2 * n for n, _ in routing), sum(2 * n * x for n, x in routing) // cp),
            Traffic("ep", "all_reduce", 1, shared),
            Traffic("cp", "all_to_all", 2 * sum(passes), exchanged // (cp * tp)),
            Traffic("cp", "all_gather", 2, 2 * hidden),
            Traffic("cp", "all_reduce", 1, held.trained),
            Traffic("tp", "all_reduce", sums + 1, sums * hidden // cp + hidden),
        ]
        return tuple(x for x in found if sizes.get(x.axis, 1) > 1)
