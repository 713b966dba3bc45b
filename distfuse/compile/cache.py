"""Plans, by content: in memory, and on disk for later runs and other ranks."""

import functools
import hashlib
import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

from distfuse.kernels import storage

T = TypeVar("T")
FORMAT_VERSION = 1
MOST_IN_MEMORY = 256

_memory: OrderedDict[str, Any] = OrderedDict()
_lock = threading.Lock()


def cached(content: str, make: Callable[[], T], on_disk: bool = True) -> tuple[T, bool]:
    """What `make` gives, and whether it was found instead. `content` must tell all that the result depends on."""
    key = hashlib.sha256(f"{_versions()}\n{content}".encode()).hexdigest()
    with _lock:
        found = _memory.get(key)
    if found is None and on_disk:
        found = _read(key)
    result = make() if found is None else found
    if found is None and on_disk:
        _write(key, result)
    with _lock:
        _memory[key] = result
        _memory.move_to_end(key)
        if len(_memory) > MOST_IN_MEMORY:
            _memory.popitem(last=False)
    return result, found is not None


@functools.cache
def _versions() -> str:
    """Our own version is a digest of our source, so that an edit in a checkout counts too."""
    package, digest = Path(__file__).parent.parent, hashlib.sha256()
    for folder in ("compile", "kernels"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{torch.__version__} {triton.__version__} {digest.hexdigest()}"


def _read(key: str) -> Any:
    data = storage.read(f"plans-v{FORMAT_VERSION}", key)
    # The key is part of the checksum, so that a whole entry under another's name is refused too.
    return pickle.loads(data[32:]) if hashlib.sha256(key.encode() + data[32:]).digest() == data[:32] else None


def _write(key: str, result: object) -> None:
    data = pickle.dumps(result)
    storage.write(f"plans-v{FORMAT_VERSION}", key, hashlib.sha256(key.encode() + data).digest() + data)
