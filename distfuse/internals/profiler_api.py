"""The private names of torch's profiler that we use."""

import torch

# A context manager that puts a named span into the trace, at a tenth of the cost of `record_function`.
Span = torch._C._profiler._RecordFunctionFast


def profiler_is_running() -> bool:
    return torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled
