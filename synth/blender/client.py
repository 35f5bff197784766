"""The typed RPC client of the Blender subprocess, which isolates Blender's output and crashes."""

import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from synth.blender.interpreter import (
    describe_incomplete_environment,
    find_blender_python,
    provide_blender_python,
)
from synth.ipc.client import SubprocessClient

if TYPE_CHECKING:  # this module stays light, so that Blender can start before NumPy is loaded
    from synth.blender.protocol import (
        BlenderInfo,
        ConversionRequest,
        DeviceAllocation,
        RendererInfo,
    )
    from synth.core.frame_spec import FrameSpec

SESSION_CLASS_PATH = "synth.blender.session:Session"


class BlenderClient(SubprocessClient):
    """Starts Blender in the background on construction. Each request blocks until its response."""

    def __init__(self) -> None:
        self._python = provide_blender_python()
        # `ptxas` comes from a wheel in synth's environment, which is not Blender's.
        ptxas_directory = Path(sysconfig.get_path("purelib"), "nvidia", "cuda_nvcc", "bin")
        search_path = os.pathsep.join([str(ptxas_directory), *os.get_exec_path()])
        super().__init__(SESSION_CLASS_PATH, self._python, PATH=search_path)

    def _describe_exit(self, exit_code: int, log_tail: str) -> str:
        if error := re.search(
            r"^(ModuleNotFoundError|SyntaxError|ImportError: bpy).*", log_tail, re.M
        ):
            hint = describe_incomplete_environment(self._python)
            return f"Blender did not start ({error[0]}). {hint}"
        return super()._describe_exit(exit_code, log_tail)

    def convert_model(self, request: "ConversionRequest", output_path: Path) -> None:
        """Run `request`, and write its result to `output_path`."""
        self.call("convert_model", request, output_path)

    def query_info(self, gpus: bool) -> "BlenderInfo":
        """Return Blender's version. GPU discovery is slow, so it runs only if `gpus` is true."""
        info: BlenderInfo = self.call("query_info", gpus)
        return info

    def configure_renderer(
        self, quality: str, allocation: "DeviceAllocation", has_depth: bool
    ) -> "RendererInfo":
        """Prepare the process to render. It accepts no model conversions afterwards."""
        renderer: RendererInfo = self.call("configure_renderer", quality, allocation, has_depth)
        return renderer

    def save_blend(self, frame: "FrameSpec", path: Path) -> None:
        self.call("save_blend", frame, path.absolute())


_prestarted_clients: list[BlenderClient] = []


@contextmanager
def prestart_blender() -> Iterator[None]:
    """Start the process for the next `start_blender` while the caller imports and validates."""
    if find_blender_python():  # bad input must not wait for Blender's installation
        _prestarted_clients.append(BlenderClient())
    try:
        yield
    finally:
        if _prestarted_clients:
            _prestarted_clients.pop().close()


def start_blender() -> BlenderClient:
    """Return the prestarted client, or a new one if there is none."""
    return _prestarted_clients.pop() if _prestarted_clients else BlenderClient()
