"""The RPC client of a subprocess, its restart policy and its exit diagnosis.

This module must not import NumPy, so that Blender can start before NumPy is loaded.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, Self

from synth.ipc.watchdog import POLL_INTERVAL_S, Watchdog, list_process_tree
from synth.utils.errors import SynthError

DEBIAN_PACKAGES = "libx11-6 libxrender1 libxfixes3 libxi6 libxkbcommon0 libsm6 libgl1"
FEDORA_PACKAGES = "libX11 libXrender libXfixes libXi libxkbcommon libSM mesa-libGL"
MAX_RETRIES = 3

_LOG_TAIL_BYTES = 2000
_PACKAGE_PARENT = Path(__file__).parents[2]
# The child must import this copy of synth, but none of the packages beside it: those may be built
# for another Python version.
_BOOTSTRAP_CODE = (
    "import sys; sys.path.insert(0, sys.argv[1]); import synth; "
    "__import__(sys.argv[2].partition('.')[0]); del sys.path[0]; "
    "import synth.ipc.server as server; server.main()"
)


def describe_exit(exit_code: int, log_tail: str) -> str:
    """Return the probable cause of a subprocess's exit and its fix, from the end of its log."""
    if library := re.search(r"(\S+): cannot open shared object file", log_tail):
        return (
            f"Blender needs the system library {library[1]}, even without a display. Install it:\n"
            f"  Debian, Ubuntu: sudo apt-get install {DEBIAN_PACKAGES}\n"
            f"  Fedora, RHEL:   sudo dnf install {FEDORA_PACKAGES}"
        )
    if "DLL load failed" in log_tail:
        return (
            "Blender needs Microsoft's Visual C++ runtime. Install it:\n"
            "  winget install Microsoft.VCRedist.2015+.x64"
        )
    if re.search(r"out of GPU|out of memory in (CUDA|HIP|cu[A-Z]|hip[A-Z])", log_tail, re.I):
        return (
            "The GPU ran out of memory. Close other programs that use it, or use --processes 1, "
            "a lower --resolution or --device cpu."
        )
    if gpu_error := re.search(
        r"RuntimeError: .*\b(CUDA|OptiX|OPTIX|HIP|oneAPI|Metal\b).*", log_tail
    ):
        return f"The GPU failed ({gpu_error[0]}). Update its driver, or use --device cpu."
    hint = "" if re.search(r"^\w*Error: ", log_tail, re.M) else ", possibly out of memory"
    return (
        f"Blender stopped with exit code {exit_code}{hint}.\n"
        f"Its last output:\n{log_tail or '(none)'}"
    )


class SubprocessExitError(SynthError):
    """The subprocess exited before it responded, or lost its device. A restart may succeed."""


class SubprocessClient:
    """Starts a subprocess that serves one object, and calls that object's methods.

    Any thread may submit requests. They start in the order of submission.

    Args:
        class_path: The class of the served object, as "module:Class".
        python: The subprocess's interpreter. None selects the current one.
        environment: Additional environment variables.
    """

    def __init__(self, class_path: str, python: Path | None = None, **environment: str) -> None:
        self.watchdog = Watchdog()
        self.on_status: Callable[[bool], None] = lambda compiling: None
        self.exited = threading.Event()
        self.exit_reason = ""
        self._request_ids = count()
        self._pending: dict[int, tuple[str, Future[Any]]] = {}
        self._send_lock = threading.Lock()
        self._state_lock = threading.Lock()
        # A killed Blender leaks its temporary directory, so that is nested in this one.
        self._temporary_directory = tempfile.TemporaryDirectory(
            prefix="synth-", ignore_cleanup_errors=True
        )
        temporary_variables = dict.fromkeys(
            ("TMPDIR", "TEMP", "TMP"), self._temporary_directory.name
        )
        self._log_file = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps the working directory off the path. -I also ignores PYTHONPATH, which ROS sets.
        interpreter = [str(python), "-I"] if python else [sys.executable, "-P"]
        arguments = [str(_PACKAGE_PARENT), class_path, self._temporary_directory.name]
        self._process = subprocess.Popen(
            [*interpreter, "-c", _BOOTSTRAP_CODE, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log_file,
            env=os.environ | temporary_variables | {"OPENBLAS_NUM_THREADS": "1"} | environment,
        )
        self._reader = threading.Thread(target=self._read_responses, daemon=True)
        self._reader.start()
        threading.Thread(target=self._run_watchdog, daemon=True).start()

    def submit(self, method: str, *arguments: object) -> Future[Any]:
        """Send a request, and return a future for the result of `method(*arguments)`."""
        assert self._process.stdin
        future: Future[Any] = Future()
        request_id = next(self._request_ids)
        message = pickle.dumps((request_id, method, arguments))
        with self._state_lock:
            if self.exited.is_set():
                raise SubprocessExitError(self.exit_reason)
            self._pending[request_id] = method, future
        with self._send_lock, suppress(OSError, ValueError):  # the reader reports a dead child
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
        return future

    def call(self, method: str, *arguments: object) -> Any:
        return self.submit(method, *arguments).result()

    def _read_responses(self) -> None:
        assert self._process.stdout
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                while True:
                    self._dispatch_response(*pickle.load(self._process.stdout))
        finally:
            self._clean_up()

    def _dispatch_response(self, request_id: int | None, response: Any) -> None:
        if request_id is None:  # a heartbeat
            self.watchdog.record_heartbeat(compiling=response)
            self.on_status(response)
            return
        with self._state_lock:
            method, future = self._pending.pop(request_id)
        self.watchdog.record_response(method)
        if isinstance(response, Exception):
            future.set_exception(response)
        else:
            future.set_result(response)

    def _describe_exit(self, exit_code: int, log_tail: str) -> str:
        return describe_exit(exit_code, log_tail)

    def _clean_up(self) -> None:
        self._process.kill()
        exit_code = self._process.wait()
        self._log_file.seek(max(0, self._log_file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
        log_tail = self._log_file.read().decode(errors="replace").strip()
        with self._state_lock:
            self.exit_reason = self.exit_reason or self._describe_exit(exit_code, log_tail)
            self.exited.set()
        for file in filter(None, (self._process.stdin, self._process.stdout, self._log_file)):
            with self._send_lock, suppress(OSError):
                file.close()
        self._temporary_directory.cleanup()
        for _, future in self._pending.values():
            future.set_exception(SubprocessExitError(self.exit_reason))

    def _run_watchdog(self) -> None:
        while not self.exited.wait(POLL_INTERVAL_S):
            with self._state_lock:
                oldest_request = next(iter(self._pending.values()), None)
            if oldest_request and (
                symptom := self.watchdog.detect_hang(self._process.pid, oldest_request[0])
            ):
                self._kill(
                    f"Blender hung: {symptom}. If it was only slow, raise SYNTH_HANG_SECONDS."
                )

    def _kill(self, reason: str) -> None:
        import psutil

        self.exit_reason = self.exit_reason or reason
        if self._process.poll() is None:
            for process in list_process_tree(self._process.pid):
                with suppress(psutil.Error):
                    process.kill()

    def close(self) -> None:
        # The subprocess has no state to save, and may be rendering a slow frame.
        self._kill("Blender was closed.")
        self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ProcessSupervisor[C: SubprocessClient]:
    """Restarts a subprocess that has exited, and retries the requests that failed.

    Args:
        launch: Starts a subprocess. It is called lazily.
        prepare: Initialises each subprocess before its first request.
        log: Receives a message for each restart.
        client: A running subprocess to use first.
    """

    def __init__(
        self,
        launch: Callable[[], C],
        prepare: Callable[[C], None],
        log: Callable[[str], None],
        client: C | None = None,
    ) -> None:
        self._launch = launch
        self._prepare = prepare
        self._log = log
        self._client = client
        self._is_prepared = False
        self._is_closed = False
        self._call_lock = threading.RLock()
        self._launch_lock = threading.Lock()

    def ensure_started(self, timeout_scale: float = 1) -> C:
        """Return a prepared client. A new one's timeouts are multiplied by `timeout_scale`."""
        with self._call_lock:
            with self._launch_lock:
                if self._is_closed:
                    raise SynthError("Blender was closed.")
                if not self._client or self._client.exited.is_set():
                    if self._client:
                        self._log(f"{self._client.exit_reason.splitlines()[0]} Starting it again.")
                    self._client = self._launch()
                    self._is_prepared = False
                    self._client.watchdog.timeout_scale *= timeout_scale
            if not self._is_prepared:
                self._prepare(self._client)
                self._is_prepared = True
            return self._client

    def call(self, method: str, *arguments: object) -> Any:
        with suppress(SubprocessExitError):
            with self._call_lock:
                future = self.ensure_started().submit(method, *arguments)
            return future.result()
        # Another thread's request may have been the cause, so retries run exclusively. The
        # timeouts double each time, in case the watchdog killed a slow frame.
        with self._call_lock:
            for retry in range(MAX_RETRIES - 1):
                with suppress(SubprocessExitError):
                    return self.ensure_started(2**retry).call(method, *arguments)
            return self.ensure_started(2 ** (MAX_RETRIES - 1)).call(method, *arguments)

    def close(self) -> None:
        with self._launch_lock:
            self._is_closed = True
        if self._client:
            self._client.close()
