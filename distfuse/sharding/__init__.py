"""Annotations on a model: what of `distfuse.mesh` must know transformers and PEFT."""

from distfuse.sharding.apply import shard
from distfuse.sharding.checkpoint import save
from distfuse.sharding.planning import estimate

__all__ = ["estimate", "save", "shard"]
