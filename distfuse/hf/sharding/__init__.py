"""Annotations on a model: what of `distfuse.mesh` must know transformers and PEFT."""

from distfuse.hf.sharding.apply import shard
from distfuse.hf.sharding.checkpoint import save
from distfuse.hf.sharding.dry_run import estimate

__all__ = ["estimate", "save", "shard"]
