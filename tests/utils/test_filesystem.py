import errno
import os
import shutil

import pytest

from synth import SynthError
from synth.utils import filesystem
from synth.utils.disk_space import report_full_disk
from synth.utils.filesystem import open_atomic_path, write_atomically


@pytest.fixture
def block_replace(monkeypatch):
    """Make `os.replace` fail `failure_count` times, as it does on Windows for an open file."""

    def block(failure_count):
        replace, failures = os.replace, iter(range(failure_count))

        def replace_after_failures(source, target):
            if next(failures, None) is not None:
                raise PermissionError(errno.EACCES, "Access is denied", str(source))
            replace(source, target)

        monkeypatch.setattr(os, "replace", replace_after_failures)

    return block


def test_write_atomically_with_briefly_locked_target_retries(tmp_path, block_replace):
    block_replace(3)
    write_atomically(tmp_path / "frame.png", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_write_atomically_with_locked_target_fails_unless_optional(
    tmp_path, block_replace, monkeypatch
):
    monkeypatch.setattr(filesystem, "REPLACE_TIMEOUT_S", 0.05)
    monkeypatch.setattr(filesystem, "OPTIONAL_REPLACE_TIMEOUT_S", 0.05)
    path = tmp_path / "training.png"
    path.write_bytes(b"old")
    block_replace(10_000)
    write_atomically(path, b"new", optional=True)
    with pytest.raises(SynthError, match=r"Cannot replace .*training\.png.* Close the program"):
        write_atomically(path, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs /dev/full")
def test_report_full_disk_after_failed_write_or_copy_names_the_destination(tmp_path):
    source, target = tmp_path / "photo.jpg", tmp_path / "out/copy.jpg"
    source.write_bytes(bytes(100))
    for write in (lambda path: path.write_bytes(b"x"), lambda path: shutil.copyfile(source, path)):
        with (
            pytest.raises(SynthError, match=r"disk is full, at .*copy\.jpg\."),
            report_full_disk(),
            open_atomic_path(target) as temporary_path,
        ):
            temporary_path.symlink_to("/dev/full")
            write(temporary_path)
