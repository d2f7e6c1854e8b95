"""Reads .npy, .npz and .pt files of numbers. It runs no code in them, and rejects one that could fill the memory."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ggd_td.errors import InputError, require

MAX_BYTES = 10**9


def read_arrays(file: Path) -> dict[str, np.ndarray]:
    """The arrays by name. A lone array has the empty name."""
    with reject_damaged_file(file):
        check_size(file, get_unpacked_size(file))
        if file.suffix.lower() in (".pt", ".pth"):
            return read_tensors(file)
        with file.open("rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            return {"": loaded} if isinstance(loaded, np.ndarray) else {k: np.asarray(v) for k, v in loaded.items()}


def read_array_names(file: Path) -> list[str]:
    """The names in a .npz file, without reading the arrays."""
    with reject_damaged_file(file), zipfile.ZipFile(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def read_tensors(file: Path) -> dict[str, np.ndarray]:
    """A tensor, or a dict of them, from torch.save."""
    import torch  # here, so that arrays are read without waiting for it

    try:
        saved = torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # torch's own message advises loading it unsafely
        raise InputError(f"{file} is damaged, or holds objects other than tensors") from error
    named = saved if isinstance(saved, dict) else {"": saved}
    tensors = {name: x.detach() for name, x in named.items() if isinstance(x, torch.Tensor)}
    require(tensors, f"{file} holds neither a tensor nor a dict of tensors")
    check_size(file, sum(x.numel() * x.element_size() for x in tensors.values()))  # a view outgrows its file
    # numpy has no bfloat16 or float8.
    return {name: (x.float() if x.is_floating_point() and x.itemsize < 4 else x).numpy() for name, x in tensors.items()}


def get_unpacked_size(file: Path) -> int:
    if not zipfile.is_zipfile(file):
        return file.stat().st_size
    with zipfile.ZipFile(file) as archive:
        return sum(member.file_size for member in archive.infolist())


def check_size(file: Path, size: int) -> None:
    message = f"{file} holds {size / 1e9:.2f} GB, and the limit is {MAX_BYTES / 1e9:g} GB"
    require(size <= MAX_BYTES, f"{message}. Save a random sample of it: the fits use a million values at most")


@contextmanager
def reject_damaged_file(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:  # a header may claim any size
        # numpy calls any unknown file a pickle, and advises loading it unsafely.
        cause = "it is text, a pickle or Python objects" if "pickle" in str(error) else error
        raise InputError(f"{file} is not a .npy or .npz array of numbers: {cause}") from error
