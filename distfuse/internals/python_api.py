"""Tells whether any of many dictionaries has changed, or of many storages has a new user, in a few microseconds."""

import ctypes
import functools
import operator
import platform
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C._dynamo.guards import dict_version

from distfuse.internals.torch_api import storage_identity, storage_uses

# Up to 3.12, CPython keeps a tag after a dictionary's reference count, type and length, and changes it at each write.
# 3.13 still has the tag, but leaves it alone when an object's attribute is set.
_TYPE_WORD, _TAG_WORD = 1, 3
_USES_WORD = 1  # In a storage of torch's, the reference counts follow the table of virtual functions.


def _words_reader(addresses: Sequence[int], owners: Sequence[object]) -> Callable[[], object]:
    start = min(addresses)
    words = np.sort([(address - start) // 8 for address in addresses])
    # The span covers memory that is not ours, but only those words are read, and `owners` keeps them alive.
    span = np.frombuffer(memoryview((ctypes.c_uint64 * (int(words[-1]) + 1)).from_address(start)), np.uint64)
    return lambda: (len(owners), span.take(words).tobytes())


def _tags_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    addresses = [*(id(each) + 8 * _TAG_WORD for each in dicts), *(id(each) + 8 * _TYPE_WORD for each in typed)]
    return _words_reader(addresses, (*dicts, *typed, *map(type, typed)))


def _watching_reader(dicts: Sequence[dict[Any, Any]], typed: Sequence[object] = ()) -> Callable[[], object]:
    """From Python 3.12 on, torch's function takes 0.2 microseconds for each, and a block has hundreds."""
    # It does not count an `update` of an empty dictionary, unless that is an ordered one.
    empty = [each for each in dicts if not each and not isinstance(each, OrderedDict)]
    return lambda: (list(map(dict_version, dicts)), list(map(type, typed)), any(empty))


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


def _uses_in_memory(tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    return _words_reader([storage_identity(tensor) + 8 * _USES_WORD for tensor in tensors], tensors)


@functools.cache
def _uses_lie_there() -> bool:
    probe = torch.empty(1, device="cpu")
    read = _uses_in_memory([probe])
    alone, view = read(), probe.data
    shared = read()
    del view
    return alone == read() != shared


def uses_reader(tensors: Sequence[torch.Tensor]) -> Callable[[], object]:
    """A function whose result is as at first whenever the tensors' storages have as many users as at first."""
    if sys.maxsize > 2**32 and _uses_lie_there():
        return _uses_in_memory(tensors)
    return lambda: [storage_uses(storage_identity(tensor)) for tensor in tensors]
