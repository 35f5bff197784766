"""Runs BlenderProc 2.8 on the bpy 4.2 wheel, in place of the Blender that it would download."""

import os
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from unittest.mock import MagicMock

import bpy

os.environ["INSIDE_OF_THE_INTERNAL_BLENDER_PYTHON_ENVIRONMENT"] = "1"
sys.path.append(sysconfig.get_path("purelib"))
sys.modules["blenderproc.python.utility.SetupUtility"] = MagicMock()

import blenderproc as bproc
from blenderproc.python.utility import Initializer
from blenderproc.python.utility.Utility import Utility


class _BpyProxy:
    """A proxy for bpy that reports the language en_US, since the wheel has no language setting."""

    context = MagicMock(wraps=bpy.context, preferences=MagicMock(view=MagicMock(language="en_US")))
    context.scene = bpy.context.scene

    def __getattr__(self, name):
        return getattr(bpy, name)


@contextmanager
def open_blenderproc():
    """Yield the initialised module, and exit the process at the end of the block."""
    bproc.clean_up(clean_up_camera=True)
    Initializer.bpy = _BpyProxy()
    with tempfile.TemporaryDirectory() as Utility.temp_dir:
        bproc.init(clean_up_scene=False)
        yield bproc
    os._exit(0)  # the wheel crashes while Python shuts down
