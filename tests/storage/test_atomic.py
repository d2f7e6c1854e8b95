from pathlib import Path
from unittest import mock

import pytest

from ggd_td.storage import atomic


@pytest.fixture
def path():
    Path("file.pt").write_bytes(b"old")
    return Path("file.pt")


def test_failed_block_keeps_previous_file(path):
    with pytest.raises(LookupError), atomic.open_atomic(path) as file:
        file.write(b"new")
        raise LookupError
    assert (path.read_bytes(), list(Path().iterdir())) == (b"old", [path])


def test_replace_is_retried_after_permission_error(path):
    """Windows raises it while a reader has the destination open."""
    errors, replace = [PermissionError()] * 2, Path.replace

    def replace_after_errors(source, destination):
        if errors:
            raise errors.pop()
        return replace(source, destination)

    with mock.patch.object(Path, "replace", replace_after_errors), atomic.open_atomic(path) as file:
        file.write(b"new")
    assert (errors, path.read_bytes()) == ([], b"new")


def test_persistent_permission_error_times_out(path, monkeypatch):
    monkeypatch.setattr(atomic, "REPLACE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(Path, "replace", mock.Mock(side_effect=PermissionError("in use")))
    with pytest.raises(OSError, match=r"cannot write file\.pt: in use"), atomic.open_atomic(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), list(Path().iterdir())) == (b"old", [path])
