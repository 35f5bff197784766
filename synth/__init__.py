"""Labelled training images from CAD models, rendered with Blender Cycles."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from synth.utils.errors import SynthError as SynthError

# These libraries read their opt-outs on import. Worker processes inherit the variables.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", NO_ALBUMENTATIONS_UPDATE="1"
)

if TYPE_CHECKING:
    from synth.augmentation.api import augment as augment
    from synth.cad.inspection import inspect as inspect
    from synth.colour_matching.api import match as match
    from synth.dataset.merge import merge as merge
    from synth.detection.api import detect as detect
    from synth.detection.detector import Detector as Detector
    from synth.detection.localisation import Locator as Locator
    from synth.detection.stream import Watch as Watch
    from synth.evaluation.api import evaluate as evaluate
    from synth.exporters.api import export as export
    from synth.rendering.api import blend as blend
    from synth.rendering.api import preview as preview
    from synth.rendering.api import render as render
    from synth.rendering.cluster.launcher import join_cluster as join_cluster
    from synth.rendering.cluster.launcher import start_cluster as start_cluster
    from synth.rendering.diagnostics import doctor as doctor
    from synth.reporting.api import report as report
    from synth.tools.calibration import calibrate as calibrate
    from synth.tools.dataset_check import check as check
    from synth.tools.photo_selection import select_photos as select_photos
    from synth.tools.scene_init import init as init
    from synth.training.api import train as train

# Loaded on first use, so that `synth --help` and Blender's process start quickly.
_MODULE_OF = {
    "augment": "synth.augmentation.api",
    "blend": "synth.rendering.api",
    "calibrate": "synth.tools.calibration",
    "check": "synth.tools.dataset_check",
    "detect": "synth.detection.api",
    "Detector": "synth.detection.detector",
    "doctor": "synth.rendering.diagnostics",
    "evaluate": "synth.evaluation.api",
    "export": "synth.exporters.api",
    "init": "synth.tools.scene_init",
    "inspect": "synth.cad.inspection",
    "join_cluster": "synth.rendering.cluster.launcher",
    "Locator": "synth.detection.localisation",
    "match": "synth.colour_matching.api",
    "merge": "synth.dataset.merge",
    "preview": "synth.rendering.api",
    "render": "synth.rendering.api",
    "report": "synth.reporting.api",
    "select_photos": "synth.tools.photo_selection",
    "start_cluster": "synth.rendering.cluster.launcher",
    "train": "synth.training.api",
    "Watch": "synth.detection.stream",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'synth' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return ["SynthError", *_MODULE_OF]
