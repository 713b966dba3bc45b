"""A compiled module that an earlier release pickled names these classes and functions. It loads uncompiled."""

import functools
import pkgutil
import sys
import types
from typing import Any

MOVED = {
    "distfuse.capture.record": {"Record": "distfuse.capture.log:CompileLog"},
    "distfuse.capture.shortcuts": {"_Slot": "builtins:object"},
    "distfuse.capture.modules": {"_call_own_forward": "distfuse.hf.forwards:_call_own_forward"},
    "distfuse.capture.adapters": {"ParamWrapper": "distfuse.hf.adapters:ParamWrapper"},
}


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(MOVED[module][name])


def keep_old_names() -> None:
    for name in MOVED:
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = functools.partial(_find, name)
