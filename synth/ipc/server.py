"""The RPC loop of a subprocess, which exchanges pickled messages over its standard streams."""

import os
import pickle
import pkgutil
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, BinaryIO

# Loaded before any thread starts: an import that overlaps bpy's can deadlock.
import psutil

from synth.utils.errors import SynthError

_responses: SimpleQueue[tuple[int | None, object]] = SimpleQueue()


def send_heartbeat(compiling: bool) -> None:
    """Tell the parent that this process is alive, and whether it is compiling kernels."""
    _responses.put((None, compiling))


def _run_then_exit(loop: Callable[[], None], temporary_directory: str) -> None:
    """Run `loop`, then exit. The pipes break when the parent dies, so no orphan remains."""
    try:
        with suppress(EOFError, BrokenPipeError):
            loop()
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        with suppress(Exception):
            for descendant in psutil.Process().children(recursive=True):
                descendant.kill()
        shutil.rmtree(temporary_directory, ignore_errors=True)
        os._exit(1)


def _read_requests(request_pipe: BinaryIO, requests: SimpleQueue[bytes]) -> None:
    while True:
        requests.put(pickle.load(request_pipe))


def _write_responses(response_pipe: BinaryIO) -> None:
    while True:
        pickle.dump(_responses.get(), response_pipe, protocol=pickle.HIGHEST_PROTOCOL)
        response_pipe.flush()


def _send_future_result(request_id: int, future: Future[Any]) -> None:
    _responses.put((request_id, future.exception() or future.result()))


def _serve_requests(class_path: str, requests: SimpleQueue[bytes]) -> None:
    server = pkgutil.resolve_name(class_path)()
    while True:
        request_id, method, arguments = pickle.loads(requests.get())
        try:
            response = getattr(server, method)(*arguments)
        except (SynthError, OSError) as error:
            response = error
        if isinstance(response, Future):
            response.add_done_callback(partial(_send_future_result, request_id))
        else:
            _responses.put((request_id, response))
        del response  # a frame's passes are large


def main() -> None:
    class_path, temporary_directory = sys.argv[2:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends this process
    # Blender prints to descriptor 1, and on Windows a DLL cannot load while a thread waits on
    # descriptor 0, so both pipes move to new descriptors.
    request_pipe, response_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: SimpleQueue[bytes] = SimpleQueue()
    for loop in (
        partial(_read_requests, request_pipe, requests),
        partial(_write_responses, response_pipe),
    ):
        threading.Thread(
            target=_run_then_exit, args=(loop, temporary_directory), daemon=True
        ).start()
    _run_then_exit(partial(_serve_requests, class_path, requests), temporary_directory)
