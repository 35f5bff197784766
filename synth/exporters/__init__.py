"""The registry of label formats. The CLI imports it, so each format's module is loaded on use.

To add a format, write a module that defines an `Exporter`, and add it to `_BUILTIN_EXPORTERS`.
Another distribution declares the same name and reference in the entry-point group
`synth.exporters`.
"""

from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from synth.utils.errors import SynthError, suggest_choice

if TYPE_CHECKING:
    from synth.exporters.context import Exporter

_ENTRY_POINT_GROUP = "synth.exporters"
_BUILTIN_EXPORTERS = {
    "coco": "synth.exporters.coco:EXPORTER",
    "voc": "synth.exporters.voc:EXPORTER",
    "darknet": "synth.exporters.darknet:EXPORTER",
    "yolo": "synth.exporters.yolo:EXPORTER",
    "yolo-seg": "synth.exporters.yolo_seg:EXPORTER",
    "yolo-obb": "synth.exporters.yolo_obb:EXPORTER",
    "yolo-pose": "synth.exporters.yolo_pose:EXPORTER",
    "bop": "synth.exporters.bop:EXPORTER",
}


def _build_registry() -> dict[str, EntryPoint]:
    """Return each format's entry point by lower-case name. Built-in names take precedence."""
    registry = {
        name: EntryPoint(name, reference, _ENTRY_POINT_GROUP)
        for name, reference in _BUILTIN_EXPORTERS.items()
    }
    for entry_point in entry_points(group=_ENTRY_POINT_GROUP):
        registry.setdefault(entry_point.name.lower(), entry_point)
    return registry


_REGISTRY = _build_registry()
FORMATS = tuple(_REGISTRY)
IMAGE_MODES = ("copy", "link", "jpeg")


def load_exporter(format: str) -> Exporter:
    """Import and return the exporter of `format`. Raises `SynthError` if there is no valid one."""
    from synth.exporters.context import Exporter

    if format not in _REGISTRY:
        raise SynthError(f"Unknown format '{format}'. {suggest_choice(format, FORMATS)}")
    entry_point = _REGISTRY[format]
    try:
        exporter = entry_point.load()
    except (ImportError, AttributeError) as error:
        raise SynthError(
            f"Cannot load {entry_point.value} for format '{format}': {error}. Reinstall the "
            "package that provides it."
        ) from error
    if not isinstance(exporter, Exporter):
        raise SynthError(
            f"{entry_point.value}, for format '{format}', has type {type(exporter).__name__}; "
            "expected synth.exporters.context.Exporter. Correct the entry point."
        )
    return exporter
