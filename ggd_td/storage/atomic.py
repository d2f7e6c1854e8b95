"""Atomic writes: a kill or a full disk leaves the previous file intact."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

REPLACE_TIMEOUT_SECONDS = 10.0


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` if the block succeeds. Its name is fixed, so kills leave at most one."""
    temporary_path = path.with_name(path.name + ".tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            yield file
        commit_file(temporary_path, path)
    except (OSError, RuntimeError) as error:  # torch.save hides the OSError behind a RuntimeError
        raise OSError(f"cannot write {path}: {error.__context__ or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def create_atomic(path: Path) -> Iterator[Path]:
    """Like open_atomic, for a library that needs a path. It has the suffix of `path`, and no special characters."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as directory:
        temporary_path = Path(directory, f"output{path.suffix.lower()}").absolute()
        yield temporary_path
        commit_file(temporary_path, path)


def commit_file(source: Path, destination: Path) -> None:
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(destination)
            return
        except PermissionError:  # on Windows, while a reader has the destination open
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
