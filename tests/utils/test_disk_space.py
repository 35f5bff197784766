import pytest

from synth import SynthError
from synth.utils import disk_space
from synth.utils.progress import Progress


class RecordingProgress(Progress):
    def __init__(self):
        self.messages = []

    def log_message(self, message):
        self.messages.append(message)


def test_disk_monitor_after_sample_logs_estimate_once(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_space, "get_free_bytes", lambda _: 200e9)
    progress = RecordingProgress()
    monitor = disk_space.DiskMonitor(tmp_path, 36_008, progress)
    for written_count in range(1, 100):
        monitor.record_write(2_500_000)
        assert len(progress.messages) == (written_count >= 8)
    assert progress.messages == ["Disk: needs about 90.0 GB, and 200.0 GB is free"]


def test_disk_monitor_with_shrinking_free_space_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_space, "_CHECK_INTERVAL_S", 0)
    monkeypatch.setattr(disk_space, "get_free_bytes", lambda _, free=iter([1e9, 3e7]): next(free))  # noqa: B008
    monitor = disk_space.DiskMonitor(tmp_path, 100, RecordingProgress())
    monitor.record_write(10**7, item_count=10)
    with pytest.raises(SynthError, match="needs about 80 MB more, and its disk has 30 MB free"):
        monitor.record_write(10**7, item_count=10)


def test_require_space_for_missing_directory_measures_its_ancestor(tmp_path):
    disk_space.require_space(tmp_path / "a/b", 1)
    with pytest.raises(SynthError, match=r"1000\.0 TB"):
        disk_space.require_space(tmp_path / "a/b", 1e15)
    assert not list(tmp_path.iterdir())
