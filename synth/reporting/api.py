"""`synth.report`: embeds statistics, thumbnails and the scripts of `viewer/` in one HTML page."""

import base64
import hashlib
import html
import json
import math
from dataclasses import asdict
from importlib import resources
from io import BytesIO
from pathlib import Path
from string import Template
from unicodedata import east_asian_width

import cv2
import numpy as np
from PIL import Image

from synth.core import masks
from synth.dataset.manifest import MANIFEST_FILE_NAME, Manifest
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset, open_yolo_dataset
from synth.imaging.drawing import find_font_paths
from synth.reporting.statistics import (
    DatasetStatistics,
    Json,
    collect_statistics,
    map_frames,
    sample_frames,
    summarise_distributions,
)
from synth.utils.filesystem import write_atomically
from synth.utils.output_paths import validate_output_file
from synth.utils.progress import NULL_PROGRESS, Progress

GALLERY_FRAME_COUNT = 120
_FRAMES_PER_CLASS = 6
_MIN_FRAME_COUNT = 6
_MAX_LABEL_COUNT = 4000  # in the gallery, so crowded frames give a smaller sample
_THUMBNAIL_SIDE_PX = 640
_GALLERY_SIZE_BYTES = 3_000_000
_WEBP_QUALITIES = (75, 55, 35, 15)

_SIGNATURE = b'<meta name="generator" content="synth report">'
_SCRIPT_NAMES = ("elements.js", "charts.js", "gallery.js", "comparison.js", "page.js")
_MAX_LISTED_ERRORS = 20


def _trace_outline(instance: Record, tolerance_px: float) -> str | None:
    """Return the instance's polygon or mask as an SVG path, or None if it has neither.

    A mask's contour passes through pixel centres, so it needs a 1 px stroke.
    """
    if polygon := instance.get("polygon"):
        return "M" + " ".join(f"{coordinate:.1f}" for coordinate in polygon) + "z"
    if not instance.get("mask"):
        return None
    # The decoded mask is column-major, so its transpose is contiguous and needs no copy.
    transposed = masks.decode_mask(instance["mask"]).T.view(np.uint8)
    contours, _ = cv2.findContours(transposed, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    path = ""
    for contour in contours:
        points = cv2.approxPolyDP(contour, tolerance_px, closed=True).reshape(-1, 2)[:, ::-1]
        x, y = points[0] + 0.5
        deltas = np.diff(points, axis=0, append=points[:1]).ravel().tolist()
        path += f"M{x} {y}l{' '.join(map(str, deltas))}z"
    return path


def _encode_data_url(image: Image.Image, max_size_bytes: int) -> str:
    for quality in _WEBP_QUALITIES:
        buffer = BytesIO()
        image.save(buffer, "WEBP", quality=quality, method=2)
        if buffer.tell() <= max_size_bytes:
            break
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def build_gallery(statistics: DatasetStatistics, progress: Progress) -> list[Json]:
    """Return the thumbnail and labels of each frame in a stratified sample."""
    max_frame_count = _MAX_LABEL_COUNT / max(statistics.labels_per_frame.mean(), 1)
    frame_count = int(np.clip(max_frame_count, _MIN_FRAME_COUNT, GALLERY_FRAME_COUNT))
    indices = sample_frames(statistics, frame_count, _FRAMES_PER_CLASS)
    side_px = round(_THUMBNAIL_SIDE_PX * min(math.sqrt(GALLERY_FRAME_COUNT / len(indices)), 1))

    def build_tile(item: DatasetItem, record: Record, image: Image.Image) -> Json:
        resolution = record["camera"]["resolution"]
        labels = [
            {
                "class": instance["class_id"],
                "box": [round(coordinate, 1) for coordinate in instance["label_box"]],
                "visible": instance.get("visible_fraction"),
                "outline": _trace_outline(instance, tolerance_px=resolution[0] / image.width / 2),
            }
            for instance in record["instances"]
            if instance["label_box"]
        ]
        return {
            "name": item.image_path.name,
            "split": item.split,
            "resolution": resolution,
            "image": _encode_data_url(image, _GALLERY_SIZE_BYTES // len(indices)),
            "labels": labels,
        }

    progress.start("Drawing the gallery", len(indices))
    return map_frames(build_tile, statistics, indices, side_px, progress)


def _resolve_output_path(out: str | Path | None, datasets: list[YoloDataset]) -> Path:
    path = Path(out or f"{datasets[0].root.resolve().name}-report.html")
    enclosing = [dataset for dataset in datasets if out is None and dataset.contains_path(path)]
    if enclosing:
        path = enclosing[0].root.resolve().parent / path
    inputs = [dataset.root for dataset in datasets]
    inputs += {item.image_path.parent for dataset in datasets for item in dataset.items}
    return validate_output_file(
        path,
        ".html",
        ".htm",
        command="report",
        inputs=inputs,
        is_replaceable=lambda content: _SIGNATURE in content[:1024],
    )


def _build_comparison(
    synthetic: DatasetStatistics, real: DatasetStatistics, progress: Progress
) -> Json:
    # Imported lazily: loading the scene schema takes as long as a small report.
    from synth.reporting.appearance import measure_appearance
    from synth.reporting.domain_gap import compare_appearances

    root = synthetic.dataset.root
    scene = Manifest.read(root).scene if (root / MANIFEST_FILE_NAME).exists() else None
    comparison = compare_appearances(
        measure_appearance(synthetic, progress), measure_appearance(real, progress), scene
    )
    for finding in comparison.findings:
        if suggestion := finding.suggestion:
            progress.log_message(f"{finding.topic}: {finding.text} {suggestion.text}")
            for change in suggestion.changes:
                progress.log_message(f"  {change.key}: {change.value}")
    for note in comparison.notes:
        progress.log_message(note)
    return {"name": real.dataset.root.name, "frames": len(real.frames), **asdict(comparison)}


def _describe_errors(statistics: DatasetStatistics) -> list[str]:
    """Return the messages for unreadable frames without absolute paths, as reports are shared."""
    if not statistics.errors:
        return []
    root = statistics.dataset.root
    messages = []
    for item in statistics.dataset.items:
        if message := statistics.errors.get(item.image_path):
            record_path = item.get_sibling_path("records", ".json")
            for path in (item.image_path, item.label_path, record_path):
                base = root.parent if path.is_relative_to(root) else path.parent
                # The text of an OSError has the path's `repr`, with doubled backslashes.
                for path_text in (str(path), repr(str(path))[1:-1]):
                    message = message.replace(path_text, str(path.relative_to(base)))
            messages.append(message)
    return sorted(messages)


def _summarise_errors(all_statistics: list[DatasetStatistics], progress: Progress) -> Json:
    messages = [text for statistics in all_statistics for text in _describe_errors(statistics)]
    if messages:
        progress.log_message(f"Unreadable frames: {len(messages)}. `synth check` lists them.")
    return {"count": len(messages), "first": messages[:_MAX_LISTED_ERRORS]}


def _create_font_face(text: str) -> str:
    """Return CSS that embeds the CJK glyphs of `text`, which the system's fonts may lack."""
    characters = {character for character in text if east_asian_width(character) in ("W", "F", "H")}
    if not characters:
        return ""
    from fontTools.subset import Options, Subsetter
    from fontTools.ttLib import TTFont

    subsetter = Subsetter(Options(layout_features=[]))
    subsetter.populate(unicodes=map(ord, characters))
    buffer = BytesIO()
    with TTFont(find_font_paths()[-1], fontNumber=0, recalcTimestamp=False) as font:
        subsetter.subset(font)
        font.save(buffer)
    url = f"data:font/otf;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    return f'@font-face {{ font-family: "Class names"; src: url({url}); }}\n'


def _read_asset(name: str) -> str:
    return (resources.files("synth.reporting") / "viewer" / name).read_text("utf-8")


def _render_page(content: Json, class_names: list[str]) -> bytes:
    script = "".join(map(_read_asset, _SCRIPT_NAMES))
    page = Template(_read_asset("page.html")).substitute(
        title=html.escape(content["name"]),
        style=_create_font_face("".join(class_names)) + _read_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Escaping "<" prevents a class or file name from closing the script element.
        content=json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )
    return page.encode(errors="replace")


def report(
    dataset: str | Path,
    out: str | Path | None = None,
    *,
    real: str | Path | None = None,
    progress: Progress = NULL_PROGRESS,
) -> Path:
    """Write an offline HTML report on a dataset, and return its path.

    Args:
        dataset: A YOLO dataset directory, or its `data.yaml`.
        out: Output file. The default is `NAME-report.html` in the working directory.
        real: A directory of photos, with or without labels, to compare the dataset with.
        progress: Receives progress updates and the suggested scene changes.
    """
    datasets = [open_yolo_dataset(path) for path in (dataset, real) if path is not None]
    output_path = _resolve_output_path(out, datasets)
    all_statistics = [collect_statistics(yolo_dataset, progress) for yolo_dataset in datasets]
    statistics = all_statistics[0]
    content = {
        "name": datasets[0].root.resolve().name,
        **summarise_distributions(statistics),
        "gallery": build_gallery(statistics, progress),
        "real": None
        if real is None
        else _build_comparison(statistics, all_statistics[1], progress),
        "errors": _summarise_errors(all_statistics, progress),
    }
    write_atomically(output_path, _render_page(content, datasets[0].class_names))
    return output_path
