"""Changing another library's methods, for good or for one call."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, `owner.name(...)` is `wrapper(original, ...)`."""
    if not hasattr(owner, name):
        raise RuntimeError(
            f"distfuse builds on {owner.__name__}.{name}, which this release of {owner.__module__.split('.')[0]} "
            "lacks. It is tested with transformers 5.17 and 5.27, and accelerate 1.15 and 1.16: install one of those."
        )
    bound = isinstance(vars(owner).get(name), classmethod)
    original = getattr(owner, name).__func__ if bound else getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if bound else wrapped)


@contextlib.contextmanager
def temporarily(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """A script may set variables, such as HF_HOME, that count only before its own imports."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self.name, self.action, self.searching = name, action, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        with temporarily(self, searching=True):
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                self.action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
