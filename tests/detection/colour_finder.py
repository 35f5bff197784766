"""A hand-written ONNX detector with known outputs, and test images for it.

It finds the exact box of each colour patch on grey, if patches are at most 32 pixels wide and
40 apart. A class's score is its channel minus the minimum channel, divided by 255.
"""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

from synth.cli import main
from synth.dataset.yolo_format import format_box_labels, format_data_yaml
from synth.detection.metadata import MODEL_FILE_NAME, ModelMetadata

NAMES = ["red", "green", "blue"]
SIZE = (256, 192)
RED, GREEN, BLUE = range(3)

_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
finder (uint8[n, h, w, 3] images) => (float[n, p, 4] boxes, float[n, p, 3] scores)
<float full = {255}, float least = {20}, float far = {1e5}, int64 rows = {2}, int64 columns = {3},
 int64[3] as_scores = {0, 3, -1}, int64[3] as_boxes = {0, 4, -1}, float one = {1},
 float[1, 4, 1, 1] signs = {-1, -1, 1, 1}>
{
    planes = Transpose<perm = [0, 3, 1, 2]>(images)
    pixels = Cast<to = 1>(planes)
    lowest = ReduceMin<axes = [1]>(pixels)
    colour = Sub(pixels, lowest)
    cells = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(colour)
    shares = Div(cells, full)
    flat_scores = Reshape(shares, as_scores)
    scores = Transpose<perm = [0, 2, 1]>(flat_scores)

    strongest = ReduceMax<axes = [1]>(colour)
    is_patch = Greater(strongest, least)
    zeros = Sub(lowest, lowest)
    ones = Add(zeros, one)
    right = CumSum(ones, columns)
    bottom = CumSum(ones, rows)
    minus_left = Sub(one, right)
    minus_top = Sub(one, bottom)
    edges = Concat<axis = 1>(minus_left, minus_top, right, bottom)
    nowhere = Neg(far)
    masked = Where(is_patch, edges, nowhere)
    per_cell = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(masked)
    nearby = MaxPool<kernel_shape = [9, 9], pads = [4, 4, 4, 4]>(per_cell)
    signed = Mul(nearby, signs)
    flat_boxes = Reshape(signed, as_boxes)
    boxes = Transpose<perm = [0, 2, 1]>(flat_boxes)
}
"""


def write_run(directory, names=NAMES, input_wh=SIZE, metadata=None):
    model = onnx.parser.parse_model(_GRAPH)
    model_metadata = ModelMetadata(
        model="colour-finder", class_names=names, input_wh=input_wh, confidence=0.25
    )
    onnx.helper.set_model_props(
        model, model_metadata.to_onnx_properties() if metadata is None else metadata
    )
    directory.mkdir(parents=True, exist_ok=True)
    onnx.save(model, directory / MODEL_FILE_NAME)
    return directory


def picture(*patches, size_wh=SIZE):
    """Return a grey image. Each patch is a class id, a pixel box and an optional score."""
    rgb = np.full((*size_wh[::-1], 3), 90, np.uint8)
    for class_id, (left, top, right, bottom), *score in patches:
        rgb[top:bottom, left:right] = 0
        rgb[top:bottom, left:right, class_id] = round(255 * (score[0] if score else 1))
    return rgb


def save_picture(path, *patches, size_wh=SIZE):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(*patches, size_wh=size_wh)).save(path)
    return path


def write_dataset(directory, images, names=NAMES):
    """Write `images`, which maps "val/a" to patches and labels. None omits the label file."""
    for name, (patches, labels) in images.items():
        save_picture(directory / "images" / f"{name}.png", *patches)
        if labels is not None:
            label_path = directory / "labels" / f"{name}.txt"
            label_path.parent.mkdir(parents=True, exist_ok=True)
            label_path.write_text(format_box_labels(labels, SIZE))
    (directory / "data.yaml").write_text(format_data_yaml(names))
    return directory


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run")


def command(*arguments, env=None):
    return CliRunner().invoke(
        main, [str(argument) for argument in arguments], env=env, catch_exceptions=False
    )
