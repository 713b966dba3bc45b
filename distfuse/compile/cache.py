"""Plans, by content: in memory, and on disk for later runs and other ranks."""

import hashlib
import io
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

from distfuse.compile.ops import Foreign
from distfuse.kernels import storage

T = TypeVar("T")
FORMAT_VERSION = 2
MOST_IN_MEMORY = 256

# The layers above only make graphs, whose text is in the content. Planning imports nothing from them.
_LAYERS = [Path(__file__).parent.parent / name for name in ("internals", "kernels", "compile")]
_OWN_VERSION = storage.source_digest(path for layer in _LAYERS for path in layer.rglob("*.py"))

_memory: OrderedDict[str, Any] = OrderedDict()
_lock = threading.Lock()


def cached(content: str, make: Callable[[], T], on_disk: bool = True) -> tuple[T, bool]:
    """What `make` gives, and whether it was found instead. `content` must tell all that the result depends on."""
    versions = _OWN_VERSION, sys.version_info[:2], str(torch.__version__), triton.__version__
    key = hashlib.sha256(f"{versions}\n{content}".encode(errors="backslashreplace")).hexdigest()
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


class _Portable(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, Foreign):  # Its address is in the key, and means something else in another process.
            raise pickle.PicklingError(f"{thing} exists in this process only")
        return NotImplemented


def _read(key: str) -> Any:
    data = storage.read(f"plans-v{FORMAT_VERSION}", key)
    return None if data is None else pickle.loads(data)


def _write(key: str, result: object) -> None:
    data = io.BytesIO()
    try:
        _Portable(data).dump(result)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return  # An op got an object of the user's that cannot leave the process. The plan stays in memory.
    storage.write(f"plans-v{FORMAT_VERSION}", key, data.getvalue())
