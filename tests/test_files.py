import errno
import os
from contextlib import contextmanager

import pytest

from scratchnet.errors import InputError
from scratchnet.files import append_atomically, read_output_header, write_atomically


def test_a_write_replaces_the_file_and_leaves_nothing_beside_it(tmp_path):
    for content in b"the first, and longer", b"second":
        write_atomically(tmp_path / "file", content)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"second"}


def test_a_full_disk_leaves_the_old_content(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


@pytest.fixture
def limit_file_size():
    """Return a context manager that limits the size of files, by RLIMIT_FSIZE."""
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit


@pytest.mark.parametrize("write", [write_atomically, append_atomically])
def test_a_partial_write_changes_nothing_and_names_its_file(write, limit_file_size, tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(OSError) as caught, limit_file_size(5):
        write(path, b"much longer")
    assert caught.value.filename == str(path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_the_longest_name_can_be_written(tmp_path):
    write_atomically(path := tmp_path / ("停" * 85), b"new")
    assert path.read_bytes() == b"new"


def test_a_write_follows_a_symlink(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "file").read_bytes() == b"new"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_a_valid_output_path(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="give a file"):
        read_output_header(tmp_path / "pipe")
