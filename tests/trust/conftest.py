import pytest

from distfuse.compile import pipeline


@pytest.fixture
def uncached(monkeypatch):
    """Plans made by a compiler that a test has broken must not be found by another."""
    monkeypatch.setattr(pipeline, "cached", lambda _content, make, on_disk: (make(), False))
