"""The cache on disk, which plans and kernels share: where it is, who may write to it, and how large it grows."""

import contextlib
import hashlib
import math
import os
import re
import secrets
import stat
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

DEFAULT_LIMIT_MB = 2048
_CHECKSUM_BYTES = 32

# Bytes written since each cache was last measured: measuring at every write would read the whole folder each time.
_unmeasured: Counter[Path] = Counter()
_warned: set[str] = set()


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


def source_digest(paths: Iterable[Path]) -> str:
    """Our own version, by which an edit in a checkout counts too. Take it at import: the files may change later."""
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def distrust(folder: Path) -> str:
    """Why the entries of one of `folders()` cannot be used, if so. They hold code, so nobody else may change them."""
    around = folder.parent.stat()
    # In a sticky directory such as /tmp, others cannot replace what is ours.
    if around.st_uid not in (0, os.geteuid()) or (_is_open(around) and not around.st_mode & stat.S_ISVTX):
        folder = folder.parent
    elif not os.path.lexists(folder) or _is_private(folder.stat()):
        return ""
    return (
        f"distfuse does not use the cache {folder}, as others can write to it: run chmod 700 on it, "
        "or point DISTFUSE_CACHE_DIR at a folder of your own"
    )


def _is_open(status: os.stat_result) -> bool:
    return bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not _is_open(status)


def _trusted_folder(kind: str) -> Path | None:
    folder = cache_directory() / kind
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if reason := distrust(folder):
        _warn(reason)
        return None
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _warn(message: str) -> None:
    """Once. Python's own memory of warnings is reset whenever a filter changes, as it does at each compilation."""
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=1)


def _checksum(name: str, data: bytes) -> bytes:
    """It covers the name, so that a whole entry in another's place is refused too."""
    return hashlib.sha256(name.encode() + data).digest()


def read(kind: str, name: str) -> bytes | None:
    """What was written under this name, unless it is gone, damaged or open to others. `kind` is like "plans-v2"."""
    try:
        if not (folder := _trusted_folder(kind)):
            return None
        with open(folder / name, "rb") as file:
            # Asking the open file leaves nobody a moment in which to swap it.
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / name)
    return data


def write(kind: str, name: str, data: bytes) -> None:
    most = limit()
    slack = most // 10
    try:
        if not (folder := _trusted_folder(kind)):
            return
        if _CHECKSUM_BYTES + len(data) <= most - slack:  # A larger one would push out all the others, and then itself.
            with _replacing(folder / name) as file:
                file.write(_checksum(name, data) + data)
        first = folder.parent not in _unmeasured
        _unmeasured[folder.parent] += _CHECKSUM_BYTES + len(data)
        if first or _unmeasured[folder.parent] > slack:
            _unmeasured[folder.parent] = 0
            trim(most - slack)
    except OSError as error:
        _warn(
            f"distfuse cannot write to the cache {cache_directory()} ({error.strerror}), so the next run compiles "
            "again: make room, or point DISTFUSE_CACHE_DIR at a folder that you can write to"
        )


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """The draft is named like an entry, so that one left by a killed process counts to the limit and goes in turn."""
    draft = path.with_suffix(f".draft{secrets.token_hex(8)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
        with contextlib.suppress(FileNotFoundError):  # The cache was cleared meanwhile.
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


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
