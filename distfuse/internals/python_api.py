"""Tells whether any of many dictionaries has changed, in a few microseconds."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

# Up to 3.13, CPython keeps a tag after a dictionary's reference count, type and length, and changes it at each write.
_TAG_WORD = 3


def _tags_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    owners, start = tuple(dicts), min(map(id, dicts))
    words = np.array([(id(each) - start) // 8 + _TAG_WORD for each in dicts])
    # The span covers memory that is not ours, but only the tags are read, and `owners` keeps those alive.
    span = np.frombuffer(memoryview((ctypes.c_uint64 * (int(words.max()) + 1)).from_address(start)), np.uint64)
    return lambda: (len(owners), span[words].tobytes())


@functools.cache
def _has_tags() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or sys.maxsize < 2**32 or sys.abiflags:
        return False
    probe = {"key": 1}
    read = _tags_reader([probe])
    before = read()
    probe["key"] = 2
    return read() != before


def versions_reader(dicts: Sequence[dict[Any, Any]]) -> Callable[[], object]:
    """A function whose result changes whenever one of the dictionaries does."""
    # From Python 3.12 on, torch's function takes 0.2 microseconds for each, and a block has hundreds.
    return _tags_reader(dicts) if _has_tags() else lambda: list(map(dict_version, dicts))
