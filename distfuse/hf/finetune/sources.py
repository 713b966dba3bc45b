"""Finds the data behind a name: a file, an archive, a folder, or a dataset on the Hub."""

import contextlib
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distfuse.hf.finetune import formats
from distfuse.hf.finetune.errors import InputError, Place
from distfuse.hf.finetune.formats import Values
from distfuse.hf.finetune.options import Options

ARCHIVES = {".zip", ".tar", ".tgz"}
COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", *ARCHIVES}
WORKBOOKS = {".xls", ".xlsx", ".ods", ".numbers"}
DATA_SUFFIXES = {*formats.SUFFIXES, *COMPRESSED, *WORKBOOKS, ".parquet", ".arrow", ".txt", ".md"}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Reader:
    options: Options
    split: str
    scratch: Path
    notify: Callable[[str], None]

    def values(self, name: str) -> Values:
        path = Path(name).expanduser()
        subset = self.options.subset if name == self.options.data else None
        if os.path.isdir(path) and not subset:
            yield from self._folder(path, name)
        elif os.path.exists(path) and not os.path.isdir(path):
            is_archive = not ARCHIVES.isdisjoint(suffix.lower() for suffix in path.suffixes)
            if subset or not (is_archive or self.split in ("train", "all")):
                part = f"subset {subset}" if subset else f"split {self.split}"
                raise InputError(
                    f"{name} is one file, and has no {part}. Drop that option; --eval-data names a second."
                )
            yield from self._file(path, name)
        elif os.path.isdir(path) or (HUB_NAME.fullmatch(name) and path.suffix.lower() not in DATA_SUFFIXES):
            with _reading(
                name, "Give a file, a folder, or a dataset on the Hub with its --subset and --split."
            ) as datasets:
                yield from _rows(datasets.load_dataset(name, subset, split=self.split), name)
        else:
            raise InputError(f"Cannot read {name}: there is no such file or folder. Check the path.")

    def _choose(self, splits: dict[Any, Any], name: str) -> list[Any]:
        splits = {str(split): part for split, part in splits.items()}
        if self.split == "all":
            return list(splits.values())
        if self.split not in splits:
            raise InputError(f"{name} has no split {self.split}. Name one of these: {', '.join([*splits, 'all'])}.")
        return [splits[self.split]]

    def _folder(self, folder: Path, name: str) -> Values:
        if (folder / "dataset_dict.json").exists() or any(folder.glob("data-*.arrow")):
            with _reading(name, "Save it again with save_to_disk.") as datasets:
                saved = datasets.load_from_disk(str(folder))
            for rows in self._choose(saved, name) if isinstance(saved, dict) else [saved]:
                yield from _rows(rows, name)
            return
        folder = folder.resolve()
        if self.options.output.resolve().is_relative_to(folder):
            raise InputError(f"--output lies in {name}, and its files would be read as data. Put it elsewhere.")
        with _reading(name, "Put the data files into it.") as datasets:
            base = glob.escape(str(folder))
            patterns = datasets.data_files.get_data_patterns(base)
            splits = datasets.data_files.DataFilesDict.from_patterns(patterns, base)
            every = datasets.data_files.resolve_pattern("**", base)
        chosen = {file for files in self._choose(splits, name) for file in files} if self.split != "all" else set(every)
        files = sorted(map(Path, every))
        read = {file for file in files if str(file) in chosen and file.suffix.lower() in DATA_SUFFIXES}
        if left := [str(file.relative_to(folder)) for file in files if file not in read]:
            shown = ", ".join(left[:5]) + f" and {len(left) - 5} more" * (len(left) > 5)
            self.notify(f"Not read from {name}, for their suffix or as they are not in --split {self.split}: {shown}.")
        for file in sorted(read):
            yield from self._file(file, os.path.join(name, file.relative_to(folder)))

    def _file(self, path: Path, name: str, suffixes: list[str] | None = None) -> Values:
        suffixes = [suffix.lower() for suffix in path.suffixes] if suffixes is None else suffixes
        suffix = suffixes[-1] if suffixes else ""
        with contextlib.ExitStack() as stack:
            try:
                if not path.is_file():  # A pipe can be read only once.
                    copy = stack.enter_context(tempfile.NamedTemporaryFile(dir=self.scratch))
                    shutil.copyfileobj(stack.enter_context(path.open("rb")), copy)
                    copy.flush()
                    path = Path(copy.name)
                start = stack.enter_context(path.open("rb")).read(len(LFS_POINTER))
            except OSError as error:
                raise InputError(f"Cannot read {name}: {error.strerror}. Give a file that you may read.") from None
            if start == LFS_POINTER:
                raise InputError(f"{name} is a Git LFS pointer, and not the data. Fetch that with `git lfs pull`.")
            cure = "If it is damaged or cut short, download or save it again."
            if suffix in COMPRESSED:
                cache = stack.enter_context(tempfile.TemporaryDirectory(dir=self.scratch))
                with _reading(name, cure) as datasets:
                    config = datasets.DownloadConfig(cache)
                    inner = Path(datasets.DownloadManager(download_config=config).extract(str(path.absolute())))
                yield from self._folder(inner, name) if inner.is_dir() else self._file(inner, name, suffixes[:-1])
            elif suffix == ".parquet":
                with _reading(name, cure) as datasets:
                    files = glob.escape(str(path.absolute()))
                    reader = datasets.io.parquet.ParquetDatasetReader(files, cache_dir=self.scratch, streaming=True)
                    yield from _rows(reader.read(), name)
            elif suffix == ".arrow":
                with _reading(name, cure) as datasets:
                    yield from _rows(datasets.Dataset.from_file(str(path)), name)
            elif suffix in WORKBOOKS and self.options.data_format == "auto":
                raise InputError(f"{name} is a workbook. Save its table as CSV in UTF-8.")
            else:
                file = formats.TextFile(path, name, self.options.encoding)
                yield from formats.values(
                    file, suffix, self.options.data_format, self.options.columns or {}, self.notify
                )


@contextlib.contextmanager
def _reading(name: str, cure: str) -> Iterator[Any]:
    """Gives the `datasets` library. An installation from before it was needed still reads what it read then."""
    try:
        import datasets.io.parquet
    except ModuleNotFoundError:
        raise InputError(f"Reading {name} needs the datasets library. Install it with: pip install datasets") from None
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        yield datasets
    except InputError:
        raise
    except Exception as error:  # Each format, codec and transport behind `datasets` has errors of its own.
        raise InputError(f"Cannot read {name}: {str(error.__cause__ or error).rstrip('.')}. {cure}") from None


def _rows(rows: Iterable[dict[str, Any]], name: str) -> Values:
    for number, row in enumerate(rows, 1):
        yield Place(name, number, "row"), {column: _without_nulls(cell) for column, cell in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, such as the arguments of other tools."""
    if isinstance(value, dict):
        return {key: _without_nulls(field) for key, field in value.items() if field is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
