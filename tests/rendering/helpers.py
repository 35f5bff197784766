"""A tiny scene, and helpers that start and monitor the processes that render it."""

import subprocess
import sys
import time

import psutil

from synth.utils.progress import Progress
from tests.support import write_scene

CUBE = {"class": "cube", "box": (0.1, 0.1, 0.1), "material": {"hsv": [200, 0.7, 0.6]}}
SYNTH_COMMAND = [sys.executable, "-m", "synth"]
FRAME_COUNT = 20


def write_tiny_scene(directory):
    return write_scene(directory, [CUBE], frames=FRAME_COUNT, camera={"resolution": [32, 24]})


class RecordingProgress(Progress):
    """Calls `actions[n]` after n steps, and records messages and each frame's host."""

    def __init__(self, actions=None):
        self.actions = actions or {}
        self.step_count = 0
        self.messages = []
        self.host_names = []

    def log_message(self, message):
        self.messages.append(message)

    def record_worker_frame(self, host_name):
        self.host_names.append(host_name)

    def advance(self, steps=1):
        self.step_count += steps
        self.actions.get(self.step_count, lambda: None)()


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_s} s"
        time.sleep(0.01)
    return result


def list_descendants(pid=None):
    return psutil.Process(pid).children(recursive=True)


def have_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_exited, processes))


def start_command(*arguments, prefix=(), **options):
    command = [*prefix, *SYNTH_COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def read_until(process, expected_text):
    """Return the output of `process` up to the first line that contains `expected_text`."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if expected_text in line:
            return "".join(lines)
    raise AssertionError(
        f"the process exited without printing {expected_text!r}:\n{''.join(lines)}"
    )


def count_frames(directory):
    return len(list(directory.glob("records/*/*.json")))
