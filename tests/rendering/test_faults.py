"""After each injected fault, the dataset equals that of a run without faults."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

import synth
from synth.blender import client
from synth.cli import main
from synth.utils import disk_space
from tests.rendering.helpers import (
    FRAME_COUNT,
    RecordingProgress,
    count_frames,
    have_exited,
    list_descendants,
    start_command,
    wait_until,
)
from tests.support import read_contents


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def fault_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(
        client, "SESSION_CLASS_PATH", "tests.rendering.faulty:FaultInjectingSession"
    )
    monkeypatch.setenv("FAULTS", str(tmp_path))
    return tmp_path


@pytest.mark.skipif(os.name == "nt", reason="sends a signal to a process group")
def test_render_after_sigint_sigkill_and_power_loss_recovers(
    tiny_scene_path, expected_contents, output_directory, tmp_path
):
    temporary_directory = tmp_path / "scratch"
    temporary_directory.mkdir()
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        target_count = count_frames(output_directory) + 3
        command = start_command(
            *("render", tiny_scene_path, "--out", output_directory),
            env=os.environ | {"TMPDIR": str(temporary_directory)},
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_until(lambda: count_frames(output_directory) >= target_count)  # noqa: B023
        children = list_descendants(command.pid)
        (os.killpg if signal_number == signal.SIGINT else os.kill)(command.pid, signal_number)
        output = command.communicate()[0]
        if signal_number == signal.SIGINT:
            assert command.returncode == 130 and output.endswith("the same command resumes.\n")
        assert children and wait_until(lambda: have_exited(children), 10)  # noqa: B023
        assert "Traceback" not in output and not list(temporary_directory.iterdir())

    # After a power loss, the directory entries exist but the content was not flushed.
    image = output_directory / "images/train/000000.png"
    image.write_bytes(image.read_bytes()[:100])
    (output_directory / "records/train/000001.json").write_bytes(b"")
    (output_directory / "labels/train/000002.txt").write_bytes(bytes(40))
    synth.render(tiny_scene_path, output_directory)
    assert read_contents(output_directory) == expected_contents and not list(
        output_directory.rglob("*.partial")
    )


@pytest.mark.parametrize("delay_s", [0, 0.1, 0.2, 0.3])
def test_blender_with_parent_lost_during_start_up_exits(delay_s):
    with client.BlenderClient() as blender:
        time.sleep(delay_s)
        blender._process.stdin.close()  # the only signal that its parent has exited
        assert blender.exited.wait(20)


def test_render_with_killed_and_hung_blender_restarts_it(
    tiny_scene_path, expected_contents, output_directory, fault_directory, monkeypatch
):
    monkeypatch.setenv("SYNTH_HANG_SECONDS", "1")
    (fault_directory / "9.hang").touch()
    existing_processes = set(list_descendants())
    killed = []

    def kill_blender():
        killed.extend(set(list_descendants()) - existing_processes)
        killed[0].kill()

    progress = RecordingProgress({3: kill_blender})
    synth.render(tiny_scene_path, output_directory, progress=progress)
    assert "stopped with exit code" in progress.messages[-2] and "hung" in progress.messages[-1]
    assert len(killed) == 1 and not (fault_directory / "9.hang").exists()
    assert (
        read_contents(output_directory) == expected_contents
        and set(list_descendants()) <= existing_processes
    )


def test_render_with_always_crashing_frame_reports_it_and_finishes_the_rest(
    tiny_scene_path, expected_contents, output_directory, fault_directory
):
    (fault_directory / "5.crash").touch()
    result = CliRunner().invoke(
        main, ["render", str(tiny_scene_path), "--out", str(output_directory)]
    )
    assert result.exit_code == 1 and (fault_directory / "5.crash").read_text() == "xxxx"
    assert "failed, even when tried again: 000005." in result.output
    assert "exit code 9" in result.output and count_frames(output_directory) == FRAME_COUNT - 1
    (fault_directory / "5.crash").unlink()
    assert (
        synth.render(tiny_scene_path, output_directory).new_frames == 1
        and read_contents(output_directory) == expected_contents
    )


def test_render_with_killed_worker_process_recovers(
    tiny_scene_path, expected_contents, output_directory
):
    existing_processes, killed = set(list_descendants()), []

    def kill_worker_process():
        worker_process = next(
            process
            for process in list_descendants()
            if "WorkerServer" in " ".join(process.cmdline())
        )
        killed.extend([worker_process, *list_descendants(worker_process.pid)])
        worker_process.kill()

    progress = RecordingProgress({FRAME_COUNT // 2: kill_worker_process})
    synth.render(tiny_scene_path, output_directory, device="cpu", processes=2, progress=progress)
    assert "on CPU, in 2 processes" in "\n".join(progress.messages)
    assert read_contents(output_directory) == expected_contents
    assert (
        wait_until(lambda: have_exited(killed), 10)
        and set(list_descendants()) <= existing_processes
    )


def test_render_with_full_or_nearly_full_disk_raises_and_resumes(
    tiny_scene_path, expected_contents, output_directory, monkeypatch
):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    progress = RecordingProgress({2: lambda: patch.setattr(Path, "write_bytes", write_half)})
    with monkeypatch.context() as patch, pytest.raises(synth.SynthError, match="disk is full"):
        synth.render(tiny_scene_path, output_directory, progress=progress)
    assert count_frames(output_directory) == 2 and not list(output_directory.rglob("*.partial"))

    with monkeypatch.context() as patch, pytest.raises(synth.SynthError, match="needs about"):
        patch.setattr(disk_space, "get_free_bytes", lambda _: 50_000)
        synth.render(tiny_scene_path, output_directory)
    assert (
        count_frames(output_directory) == 10
        and read_contents(synth.render(tiny_scene_path, output_directory).folder)
        == expected_contents
    )


@pytest.mark.slow
def test_render_on_real_full_disk_raises_and_resumes(tiny_scene_path, expected_contents, tmp_path):
    mount_point = tmp_path / "small"
    mount_point.mkdir()
    try:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", mount_point], check=True)
    except OSError, subprocess.CalledProcessError:
        pytest.skip("no right to mount a file system")
    try:
        with pytest.raises(synth.SynthError, match="disk is full"):
            synth.render(tiny_scene_path, mount_point / "out")
        subprocess.run(["mount", "-o", "remount,size=2m", mount_point], check=True)
        assert (
            read_contents(synth.render(tiny_scene_path, mount_point / "out").folder)
            == expected_contents
        )
    finally:
        subprocess.run(["umount", mount_point], check=True)


@pytest.mark.slow
def test_render_started_twice_concurrently_writes_once(
    tiny_scene_path, expected_contents, output_directory
):
    commands = [
        start_command("render", tiny_scene_path, "--out", output_directory) for _ in range(2)
    ]
    outputs = [command.communicate()[0] for command in commands]
    assert sum(f"{FRAME_COUNT} of them new" in output for output in outputs) == 1
    assert (
        sum("Another synth command" in output or " 0 of them new" in output for output in outputs)
        == 1
    )
    assert read_contents(output_directory) == expected_contents
