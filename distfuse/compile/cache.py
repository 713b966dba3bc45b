"""Plans, by content: in memory, and on disk for later runs and other ranks."""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import tempfile
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

T = TypeVar("T")
FORMAT_VERSION = 1
MOST_IN_MEMORY = 256

_memory: OrderedDict[str, Any] = OrderedDict()
_lock = threading.Lock()


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distfuse"
    return Path(os.environ.get("DISTFUSE_CACHE_DIR") or default).expanduser()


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


def _folder() -> Path | None:
    """Entries hold code, so they count only in a folder that nobody else can write to."""
    folder = cache_directory() / f"plans-v{FORMAT_VERSION}"
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        message = f"distfuse does not use the cache {folder}, as others can write to it: run chmod 700 on it"
        warnings.warn(f"{message}, or point DISTFUSE_CACHE_DIR at a folder of your own", stacklevel=1)
        return None
    return folder


def _read(key: str) -> Any:
    folder = _folder()
    try:
        data = (folder / key).read_bytes() if folder else b""
    except OSError:
        return None
    # The key is part of the checksum, so that a whole entry under another's name is refused too.
    return pickle.loads(data[32:]) if hashlib.sha256(key.encode() + data[32:]).digest() == data[:32] else None


def _write(key: str, result: object) -> None:
    if folder := _folder():
        data = pickle.dumps(result)
        # A cache that cannot be written only costs the next run a compilation.
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts) / key
            draft.write_bytes(hashlib.sha256(key.encode() + data).digest() + data)
            draft.replace(folder / key)
