"""What the job tells its user in place of a traceback."""

import contextlib
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class InputError(Exception):
    """Something that the user gave is wrong; the message names the cause and the cure."""


class BadRecord(Exception):
    """One record is wrong, and the others can do without it."""


@dataclass(frozen=True)
class Place:
    source: str
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.source}, {self.unit} {self.number}"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Names the file in `folder` that could not be written. Few of the writers do."""
    from safetensors import SafetensorError

    try:
        yield
    except Exception as error:
        # torch.save raises RuntimeError, in various words, and tokenizers a plain Exception.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        saving = next((x.f_locals for x in frames if x.f_globals.get("__name__") == "torch.serialization"), {})
        from_writer = saving or "(os error " in str(error)
        if isinstance(error, InputError) or not (from_writer or isinstance(error, OSError | SafetensorError)):
            raise
        files = [path for path in folder.rglob("*") if path.is_file()]
        # Files that are written within a few milliseconds have the same time.
        newest = max(files, key=lambda path: path.stat().st_mtime_ns, default=folder)
        file = getattr(error, "filename", None) or saving.get("f") or newest
        if isinstance(error, SafetensorError) or isinstance(error.__context__, SafetensorError):
            file = folder / "*.safetensors"
        reason = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or error
        raise InputError(
            f"Cannot write {file} ({reason}). Free some space there, or mend the permissions, and run the same command "
            "again: it resumes from the last whole checkpoint."
        ) from None


def printable(text: str) -> str:
    """Data must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text)
