import json
import subprocess
import sys

import numpy as np
import pytest

from synth import SynthError
from synth.detection.boxes import PAD_VALUE, apply_nms, compute_iou_matrix, letterbox_image
from synth.detection.detector import Detector
from synth.detection.metadata import ModelMetadata
from tests.detection.colour_finder import BLUE, GREEN, RED, picture, save_picture, write_run


@pytest.mark.parametrize("seed", range(12))
def test_letterbox_image_of_any_size_keeps_boxes_aligned(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(60, 1200, 2).tolist()
    box = np.array([width // 4, height // 3, width // 2, height * 2 // 3])
    letterboxed = letterbox_image(picture((RED, box), size_wh=(width, height)), (256, 160))
    rows, columns = np.nonzero(letterboxed.pixels[..., 0] > 172)
    actual_box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
    assert actual_box == pytest.approx(box * letterboxed.scale_xyxy, abs=0.7)
    assert set(np.mod(letterboxed.pixels.shape[:2], 32)) == {0}


def test_letterbox_image_in_portrait_transposes_input_size():
    pixels = letterbox_image(picture(size_wh=(100, 400)), (256, 160)).pixels
    assert pixels.shape == (256, 64, 3)
    assert letterbox_image(picture(size_wh=(1, 999)), (256, 160)).pixels[0, 1, 0] == PAD_VALUE


@pytest.mark.parametrize("seed", range(5))
def test_apply_nms_on_random_boxes_matches_reference(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 60, (150, 2))
    boxes, scores = (
        np.hstack([corners, corners + rng.uniform(15, 40, (150, 2))]),
        rng.random((150, 3)),
    )
    ious, voters = compute_iou_matrix(boxes, boxes), {}
    for flat in np.argsort(-scores, axis=None):
        box_index, class_id = divmod(flat, 3)
        suppressors = (
            key for key in voters if key[1] == class_id and ious[box_index, key[0]] > 0.5
        )
        kept = next(suppressors, (box_index, class_id))
        if scores[kept] >= 0.3 and scores[box_index, class_id] >= scores[kept] / 4:
            voters.setdefault(kept, []).append(box_index)
    letterboxed = letterbox_image(picture(), (256, 192))
    plain = apply_nms(boxes, scores, letterboxed, 0.5, 0.3)
    assert plain.to_rows() == [
        (class_id, boxes[index].tolist(), scores[index, class_id]) for index, class_id in voters
    ]
    voted = apply_nms(boxes, scores, letterboxed, 0.5, 0.3, use_box_voting=True)
    assert voted.to_rows() == [
        (
            class_id,
            pytest.approx(np.average(boxes[indices], 0, scores[indices, class_id] ** 2)),
            scores[index, class_id],
        )
        for (index, class_id), indices in voters.items()
    ]
    fewer = apply_nms(boxes, scores, letterboxed, 0.5, 0.8, use_box_voting=True)
    assert fewer.boxes_xyxy == pytest.approx(voted.boxes_xyxy[voted.scores >= 0.8])


def test_apply_nms_with_padding_or_nan_boxes_drops_them():
    boxes = np.array([[0, 105, 20, 125], [np.nan] * 4, [-5, 90, 20, 120]])
    letterboxed = letterbox_image(picture(size_wh=(256, 100)), (256, 192))
    assert apply_nms(boxes, np.ones((3, 1)), letterboxed).to_rows() == [(0, [0, 90, 20, 100], 1)]


@pytest.mark.parametrize("zoom", [1, 2, 4])
def test_find_at_any_scale_returns_sorted_boxes_in_image_pixels(run, zoom):
    patches = [(BLUE, (200, 150, 230, 170), 1.0), (RED, (0, 7, 21, 30), 0.6)]
    rgb = picture(*patches, (GREEN, (100, 80, 110, 90), 0.2)).repeat(zoom, 0).repeat(zoom, 1)
    assert Detector(run).find(rgb).to_rows() == [
        (class_id, [edge * zoom for edge in box], pytest.approx(score))
        for class_id, box, score in patches
    ]
    assert len(Detector(run / "model.onnx").find(rgb, confidence=0.1)) == 3


def test_find_with_two_matching_classes_returns_one_box(run):
    rgb = picture((RED, (10, 10, 40, 40)))
    rgb[10:40, 10:40, GREEN] = 150
    assert Detector(run).find_candidates(rgb, 0.25).class_ids.tolist() == [RED, GREEN]
    assert Detector(run).find(rgb).class_ids.tolist() == [RED]


def make_properties(**changes):
    [(key, text)] = (
        ModelMetadata(model="m", class_names=["a"], input_wh=(32, 32)).to_onnx_properties().items()
    )
    return {key: json.dumps(json.loads(text) | changes)}


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "did not write"),
        (make_properties(format_version=2), "newer synth"),
        (make_properties(input_wh=[33, 32]), "input_wh.0"),
        (make_properties(), "outputs 3 classes, but its metadata lists 1"),
    ],
)
def test_detector_with_invalid_metadata_raises(tmp_path, metadata, message):
    with pytest.raises(SynthError, match=message):
        Detector(write_run(tmp_path, metadata=metadata)).find(picture())


def test_detector_with_invalid_argument_or_file_reports_cause(run, tmp_path):
    with pytest.raises(SynthError, match="uint8 RGB"):
        Detector(run).find(picture()[..., 0])
    with pytest.raises(SynthError, match="over 0 and up to 1"):
        Detector(run).find(picture(), confidence=50)
    with pytest.raises(SynthError, match="has no ONNX file"):
        Detector(tmp_path)
    (run / "model.onnx").write_bytes((run / "model.onnx").read_bytes()[:200])
    with pytest.raises(SynthError, match="not an ONNX file"):
        Detector(run)


def run_cli_without_package(package, *arguments):
    script = f"import sys; sys.modules['{package}'] = None; from synth.cli import main; main()"
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def test_detect_without_package_needs_only_onnxruntime(run, tmp_path):
    photo = save_picture(tmp_path / "a.png", (RED, (10, 10, 40, 40)))
    assert "1 red" in run_cli_without_package("torch", "detect", run, photo).stdout
    result = run_cli_without_package("onnxruntime", "detect", run, photo)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "pip install" in result.stderr and "[detect]" in result.stderr
