"""What stands in for trl's two chunked autograd functions: the same numbers, as functions of rows of logits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.capture.heads import HeadCompiler
from distfuse.compile.library.cross_entropy import shaped
from distfuse.compile.library.loss import ROW_TILE
from distfuse.internals.torch_api import autocast_dtype
from distfuse.mesh.chunks import Product, RowFunction, Source, map_rows
from distfuse.mesh.reductions import pick

# In the order of trl's results.
_SCORES = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def _log_softmax(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """In parts: each row's maximum, the logits less that, and their log-sum-exp."""
    top = z.detach().amax(1, keepdim=True)
    return top, z - top, (z - top).exp().sum(1, keepdim=True).log()


def _entropy(shifted: Tensor, log_sum: Tensor) -> Tensor:
    return log_sum - (shifted.exp() * shifted).sum(1, keepdim=True) * (-log_sum).exp()


def _shaping(scale: float, softcap: float | None, temperature: float) -> list[float]:
    """The temperature comes after the soft cap, which is the same as dividing both others by it."""
    return [scale / temperature, (softcap or 0.0) / temperature]


@dataclass(frozen=True)
class _Scores:
    names: tuple[str, ...]

    def function(self) -> RowFunction:
        names = self.names

        def token_scores(logits: list[Tensor], operands: list[Tensor], shaping: list[Any]) -> Sequence[Tensor]:
            z, labels = shaped(logits[0], *shaping), operands[0]
            (top, shifted, log_sum), picked = _log_softmax(z), pick(z, labels)
            scores = {"log_probs": picked - top - log_sum, "entropy": _entropy(shifted, log_sum)}
            scores["log_sum_sq_probs"] = ((2 * shifted).exp().sum(1, keepdim=True).log() - 2 * log_sum).detach()
            scores["mean_logits"] = z.detach().mean(1, keepdim=True)
            earlier = torch.arange(z.shape[1], device=z.device, dtype=torch.int32) < labels.int()
            scores["is_top1"] = (picked >= top) & (picked > torch.where(earlier, z, -math.inf).amax(1, keepdim=True))
            return [scores[name][:, 0].clone() for name in names]

        return token_scores


@dataclass(frozen=True)
class _Divergence:
    """From the teacher to the student at `beta` 0, the other way at 1, and the Jensen-Shannon one between."""

    beta: float

    def function(self) -> RowFunction:
        beta = self.beta

        def divergence(logits: list[Tensor], _operands: list[Tensor], shaping: list[Any]) -> Sequence[Tensor]:
            sides = [_log_softmax(shaped(x, *shaping[2 * n : 2 * n + 2]))[1:] for n, x in enumerate(logits)]
            student, teacher = (shifted - log_sum for shifted, log_sum in sides)
            if beta in (0, 1):
                terms = student.exp() * (student - teacher) if beta else teacher.exp() * (teacher - student)
            else:
                mixed = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
                terms = (1 - beta) * student.exp() * (student - mixed) + beta * teacher.exp() * (teacher - mixed)
            return terms.sum(1), _entropy(*sides[0])[:, 0].detach().clone()

        return divergence


def _source(hidden: Tensor, weight: Tensor, bias: Tensor | None, unrounded: bool = False) -> Source:
    dtype = autocast_dtype(hidden) or hidden.dtype
    return Source([Product(hidden, weight, bias, dtype)], len(weight), unrounded=unrounded)


def _asks_for_more(compiler: HeadCompiler, options: tuple[Any, ...]) -> bool:
    """Each release of trl appends options, which do nothing while they are None."""
    if asked := any(option is not None for option in options):
        compiler.report("trl's own loss ran, for an option that ours lacks, such as support_ids or vocab_size")
    return asked


def token_scores(
    compiler: HeadCompiler,
    original: Callable[..., Any],
    /,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: tuple[str, ...],
    *options: Any,
) -> tuple[Tensor | None, ...]:
    """`ChunkedLogProbFunction`."""
    names = tuple(name for name in _SCORES if name in ("log_probs", *outputs))
    if _asks_for_more(compiler, options) or not len(hidden) or not (function := compiler.compiled(_Scores(names))):
        settings = temperature, chunk_size, final_logit_softcapping, logit_scale, outputs
        return original(hidden, weight, bias, targets, *settings, *options)
    shaping = _shaping(logit_scale, final_logit_softcapping, temperature)
    rows, labels = len(hidden), targets[:, None]
    if fillers := -rows % ROW_TILE * hidden.is_cuda:  # cuBLAS looks for a kernel at each new size.
        hidden, labels = (F.pad(x, (0, 0, 0, fillers)) for x in (hidden, labels))
    results = map_rows(function, [_source(hidden, weight, bias)], [labels], shaping)
    scores = {name: x[:rows] if fillers else x for name, x in zip(names, results)}
    return *map(scores.get, _SCORES), None


def divergence(
    compiler: HeadCompiler,
    original: Callable[..., Any],
    /,
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    """`ChunkedDivergenceFunction`. As there, the logits are not rounded to half precision."""
    student, teacher = (student_hidden, student_weight, student_bias), (teacher_hidden, teacher_weight, teacher_bias)
    ours = student_logit_scale, student_final_logit_softcapping
    theirs = teacher_logit_scale, teacher_final_logit_softcapping
    is_theirs = _asks_for_more(compiler, options) or not len(student_hidden)
    if is_theirs or not (function := compiler.compiled(_Divergence(beta))):
        return original(*student, *teacher, beta, temperature, *ours, *theirs, *options)
    frozen: list[Any] = [x if x is None else x.detach() for x in teacher]
    sources = [_source(*student, unrounded=True), _source(*frozen, unrounded=True)]  # type: ignore[misc]
    return map_rows(function, sources, [], [*_shaping(*ours, temperature), *_shaping(*theirs, temperature)])
