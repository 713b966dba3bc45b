"""Tells which of many dictionaries were written to, without looking at each where Python can report it."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from torch._C._dynamo.guards import dict_version
from torch._dynamo.eval_frame import skip_code

Dicts = Sequence[dict[Any, Any]]


class _ByWatcher:
    """From Python 3.12 on, the C API's `PyDict_Watch` reports each write as it happens."""

    # For each living instance: its dictionaries' positions by their ids, and those that were written to.
    _living: ClassVar[dict[int, tuple[dict[int, int], set[int]]]] = {}

    def __init__(self, dicts: Dicts) -> None:
        self._dicts, self._written = dicts, set[int]()
        self._living[id(self)] = {id(each): n for n, each in enumerate(dicts)}, self._written
        for each in dicts:
            ctypes.pythonapi.PyDict_Watch(_watcher()[0], ctypes.py_object(each))

    def __call__(self) -> Iterable[int]:
        return [self._written.pop() for _ in range(len(self._written))]

    def __del__(self) -> None:
        """A dictionary may be freed while an exception is raised, when no Python may run: none dies watched."""
        del self._living[id(self)]
        if not sys.is_finalizing() and len(watcher := _watcher()) == 2:
            for each in self._dicts:
                if not any(id(each) in positions for positions, _ in list(self._living.values())):
                    ctypes.pythonapi.PyDict_Unwatch(watcher[0], ctypes.py_object(each))


def _note_write(_event: int, address: int, _key: int, _value: int) -> int:
    for positions, written in list(_ByWatcher._living.values()):
        if address in positions:
            written.add(positions[address])
    return 0


@functools.cache
def _watcher() -> list[Any]:
    """Its number, and the callback, which must stay alive. The number goes once Python is ending."""
    for function in (_note_write, _ByWatcher.__del__):  # These may run inside code that is being compiled.
        skip_code(function.__code__)
    callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 3)(_note_write)
    watcher = [ctypes.pythonapi.PyDict_AddWatcher(callback), callback]
    atexit.register(lambda: ctypes.pythonapi.PyDict_ClearWatcher(watcher.pop(0)))
    return watcher


class _ByVersion:
    """Python 3.11 counts each dictionary's writes."""

    def __init__(self, dicts: Dicts) -> None:
        self._dicts, self._versions = dicts, [*map(dict_version, dicts)]
        # torch's function does not count an `update` of an empty dictionary, unless that is an ordered one.
        self._empty = [n for n, each in enumerate(dicts) if not each and not isinstance(each, OrderedDict)]

    def __call__(self) -> Iterable[int]:
        before, self._versions = self._versions, [*map(dict_version, self._dicts)]
        changed = () if before == self._versions else map(operator.ne, before, self._versions)
        return [*itertools.compress(itertools.count(), changed), *(n for n in self._empty if self._dicts[n])]


def _all_of(dicts: Dicts) -> Callable[[], Iterable[int]]:
    return lambda: range(len(dicts))


@functools.cache
def _kind_of_watch() -> Callable[[Dicts], Callable[[], Iterable[int]]]:
    """Some releases of Python 3.13 set an object's attribute without telling the watchers of its dictionary."""

    class Probe:
        value = 0

    kind, probe = _ByWatcher if sys.version_info >= (3, 12) else _ByVersion, Probe()
    probe.value = 1
    written = kind([vars(probe)])
    probe.value = 2
    return kind if written() else _all_of


def watch(dicts: Dicts) -> Callable[[], Iterable[int]]:
    """A function that gives the positions of those that may have been written to since it was last called."""
    return _kind_of_watch()(dicts)
