"""The cache on disk, which plans and kernels share: where it is, who may write to it, and how large it grows."""

import contextlib
import math
import os
import re
import stat
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

DEFAULT_LIMIT_MB = 2048

# Bytes written since each cache was last measured: measuring at every write would read the whole folder each time.
_unmeasured: Counter[Path] = Counter()


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    used: float


def cache_directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "distfuse"
    return Path(os.path.expanduser(os.environ.get("DISTFUSE_CACHE_DIR") or default))


def limit() -> int:
    """In bytes."""
    text = os.environ.get("DISTFUSE_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return int(float(text) * 2**20)
    raise ValueError(f"DISTFUSE_CACHE_MB is {text!r}: set it to a number of MiB, or unset it for {DEFAULT_LIMIT_MB}")


def distrust(folder: Path) -> str:
    """Why a folder's entries cannot be used, if so. They hold code, so nobody else may be able to write them."""
    status = folder.stat()
    if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return ""
    return (
        f"distfuse does not use the cache {folder}, as others can write to it: run chmod 700 on it, "
        "or point DISTFUSE_CACHE_DIR at a folder of your own"
    )


def _folder(kind: str) -> Path | None:
    folder = cache_directory() / kind
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        reason = distrust(folder)
    except OSError:
        return None
    if reason:
        warnings.warn(reason, stacklevel=1)
    return None if reason else folder


def read(kind: str, name: str) -> bytes:
    """An entry's bytes, which may be damaged; none if it is missing. `kind` is like "plans-v1"."""
    data = b""
    if folder := _folder(kind):
        with contextlib.suppress(OSError):
            data = (folder / name).read_bytes()
            os.utime(folder / name)
    return data


def write(kind: str, name: str, data: bytes) -> None:
    most = limit()
    if not (folder := _folder(kind)):
        return
    # A cache that cannot be written only costs the next run a compilation.
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as drafts:
        draft = Path(drafts) / name
        draft.write_bytes(data)
        draft.replace(folder / name)
    first = folder.parent not in _unmeasured
    _unmeasured[folder.parent] += len(data)
    if first or _unmeasured[folder.parent] > most // 10:
        _unmeasured[folder.parent] = 0
        trim(most - most // 10)


def folders() -> list[Path]:
    """Ours, of any version. The directory may hold the user's own files beside them."""
    found = sorted(cache_directory().glob("*-v*/"))
    return [path for path in found if re.fullmatch(r"(plans|kernels)-v\d+", path.name)]


def entries() -> list[Entry]:
    found = []
    for path in (path for folder in folders() for path in folder.glob("*")):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            if re.fullmatch(r"[0-9a-f]{64}(\.\w+)?", path.name):
                status = path.lstat()
                found.append(Entry(path, status.st_size, status.st_mtime))
    return found


def trim(most: int) -> None:
    """Removes the entries unused for longest, until `most` bytes are left."""
    kept = 0
    for entry in sorted(entries(), key=lambda entry: -entry.used):
        kept += max(entry.size, 1)
        if kept > most:
            with contextlib.suppress(OSError):
                entry.path.unlink()
