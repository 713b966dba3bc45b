"""Tells whether any of many dictionaries has changed, in a few microseconds."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

# Up to 3.13, CPython keeps a tag after a dictionary's reference count, type and length, and changes it at each write.
_TYPE_WORD, _TAG_WORD = 1, 3


def _tags_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    owners, start = (*dicts, *typed, *map(type, typed)), min(map(id, (*dicts, *typed)))
    places = [*((each, _TAG_WORD) for each in dicts), *((each, _TYPE_WORD) for each in typed)]
    words = np.sort([(id(each) - start) // 8 + word for each, word in places])
    # The span covers memory that is not ours, but only those words are read, and `owners` keeps them alive.
    span = np.frombuffer(memoryview((ctypes.c_uint64 * (int(words[-1]) + 1)).from_address(start)), np.uint64)
    return lambda: (len(owners), span.take(words).tobytes())


@functools.cache
def _has_tags() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14) or sys.maxsize < 2**32 or sys.abiflags:
        return False
    probe = {"key": 1}
    read = _tags_reader([probe])
    before = read()
    probe["key"] = 2
    return read() != before and ctypes.c_uint64.from_address(id(probe) + 8 * _TYPE_WORD).value == id(dict)


def versions_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    """A function whose result changes whenever one of the dictionaries does, or the class of one of `typed`."""
    if _has_tags():
        return _tags_reader(dicts, typed)
    # From Python 3.12 on, torch's function takes 0.2 microseconds for each, and a block has hundreds.
    return lambda: (list(map(dict_version, dicts)), list(map(type, typed)))
