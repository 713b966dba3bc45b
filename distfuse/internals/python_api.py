"""Tells whether any of many dictionaries has changed, in a few microseconds."""

import ctypes
import functools
import operator
import platform
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch._C._dynamo.guards import dict_version

# Up to 3.12, CPython keeps a tag after a dictionary's reference count, type and length, and changes it at each write.
# 3.13 still has the tag, but leaves it alone when an object's attribute is set.
_TYPE_WORD, _TAG_WORD = 1, 3


def _tags_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    owners, start = (*dicts, *typed, *map(type, typed)), min(map(id, (*dicts, *typed)))
    places = [*((each, _TAG_WORD) for each in dicts), *((each, _TYPE_WORD) for each in typed)]
    words = np.sort([(id(each) - start) // 8 + word for each, word in places])
    # The span covers memory that is not ours, but only those words are read, and `owners` keeps them alive.
    span = np.frombuffer(memoryview((ctypes.c_uint64 * (int(words[-1]) + 1)).from_address(start)), np.uint64)
    return lambda: (len(owners), span.take(words).tobytes())


def _watching_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    """From Python 3.12 on, torch's function takes 0.2 microseconds for each, and a block has hundreds."""
    return lambda: (list(map(dict_version, dicts)), list(map(type, typed)))


def _sees_changes(reader: Callable[..., Callable[[], object]]) -> bool:
    """Setting an attribute may go around the object's dictionary, and a plain write does not show that."""

    class Probe:
        value = 0

    probe = Probe()
    probe.value = 1
    read = reader([vars(probe)], [probe])
    readings = [read()]
    probe.value = 2
    readings.append(read())
    vars(probe)["value"] = 3
    readings.append(read())
    probe.__class__ = type("Other", (Probe,), {})
    return all(map(operator.ne, readings, [*readings[1:], read()]))


@functools.cache
def _fastest_reader() -> Callable[..., Callable[[], object]]:
    known = sys.implementation.name == "cpython" and sys.version_info < (3, 13) and sys.maxsize > 2**32
    for reader in [_tags_reader, _watching_reader] if known and not sys.abiflags else [_watching_reader]:
        if _sees_changes(reader):
            return reader
    warnings.warn(
        f"Python {platform.python_version()} does not report changes of attributes, so distfuse checks the whole model "
        "at every step, which is slower: update Python",
        stacklevel=1,
    )
    return lambda _dicts, _typed: object  # No two results are equal.


def versions_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    """A function whose result changes whenever one of the dictionaries does, or the class of one of `typed`."""
    return _fastest_reader()(dicts, typed)
