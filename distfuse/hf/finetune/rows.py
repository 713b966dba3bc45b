"""Rows of tokens: on disk, in training order, and as batches."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

UNSCORED = -100


@dataclass(frozen=True)
class Row:
    tokens: list[int]
    labels: list[int]

    @property
    def scored(self) -> int:
        """Nothing predicts the first token, so its label never counts."""
        return len(self.labels[1:]) - self.labels[1:].count(UNSCORED)

    def __bytes__(self) -> bytes:
        return np.array([self.tokens, self.labels], np.int32).tobytes()


@dataclass(frozen=True)
class Rows:
    """Some of the rows in a file that holds their bytes back to back. Memory holds only where they are."""

    path: Path
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Row:
        numbers = np.fromfile(self.path, np.int32, 2 * int(self.lengths[index]), offset=8 * int(self.starts[index]))
        return Row(*numbers.reshape(2, -1).tolist())

    def select(self, indices: np.ndarray) -> "Rows":
        return replace(self, starts=self.starts[indices], lengths=self.lengths[indices])


def _shuffled(count: int, shuffler: random.Random) -> np.ndarray:
    """A checkpoint resumes in the middle of this order, so it must never change."""
    return np.array(shuffler.sample(range(count), count))


def split(rows: Rows, held_out: int) -> tuple[Rows, Rows]:
    """Training and held-out rows. No seed of the user's moves the split, so that runs can be compared."""
    order = _shuffled(len(rows), random.Random(0))
    count = min(held_out, max(1, len(rows) // 10))
    return rows.select(order[count:]), rows.select(order[:count])


def in_training_order(rows: Rows, count: int, seed: int) -> Rows:
    """All rows of a run, epoch after epoch. Each step takes the next batch of them, however many ranks share it."""
    shuffler = random.Random(seed)
    epochs = [_shuffled(len(rows), shuffler) for _ in range(math.ceil(count / len(rows)))]
    return rows.select(np.concatenate(epochs)[:count])


def collate(rows: Sequence[Row], masked: bool = False) -> dict[str, torch.Tensor]:
    """Pads on the right. Causal attention never shows that padding to a scored token, so no result needs the mask."""
    width = max(len(row.tokens) for row in rows)
    batch = {
        "input_ids": torch.tensor([row.tokens + row.tokens[-1:] * (width - len(row.tokens)) for row in rows]),
        "labels": torch.tensor([row.labels + [UNSCORED] * (width - len(row.labels)) for row in rows]),
    }
    if masked:
        batch["attention_mask"] = (torch.arange(width) < torch.tensor([[len(row.tokens)] for row in rows])).long()
    return batch
