"""Real renders against boxes computed by OpenCV and Shapely."""

import numpy as np
import pytest
import trimesh
from PIL import Image
from pycocotools import mask as coco

from synth.core import masks
from tests.annotation.truth import DISTORTIONS, FRAME, layered_cases
from tests.support import read_label_boxes, read_records, render_scene


@pytest.fixture(
    scope="module", params=[*DISTORTIONS, "pinhole behind a pane", "barrel behind a pane"]
)
def occlusion_cases(request, tmp_path_factory):
    lens, _, has_pane = request.param.partition(" ")
    frames = 15 if has_pane else 80 if lens == "pinhole" else 30
    pane = {"box": (1, 0.003, 1), "position": [0, 0.3, 0], "material": {"opacity": 0.1}}
    directory = tmp_path_factory.mktemp("layers")
    return layered_cases(directory, lens, frames, [pane] if has_pane else [])


def test_visible_box_of_layered_objects_is_within_a_pixel(occlusion_cases):
    occluded_count = 0
    for _, box, amodal, occluders in occlusion_cases:
        if box is not None:
            assert box == pytest.approx(((amodal & FRAME) - occluders).bounds, abs=1)
            occluded_count += not np.allclose(box, (amodal & FRAME).bounds, atol=2)
    assert occluded_count > len(occlusion_cases) / 25


def test_full_box_of_layered_objects_is_exact(occlusion_cases):
    for instance, _, amodal, _ in occlusion_cases:
        expected = np.array((amodal & FRAME).bounds)
        if (expected[2:] - expected[:2] > 1).all():
            assert instance["full_box"] == pytest.approx(expected, abs=0.03)


def test_visible_fraction_of_layered_objects_determines_labels(occlusion_cases):
    for instance, box, amodal, occluders in occlusion_cases:
        expected = ((amodal & FRAME) - occluders).area / amodal.area
        assert instance["visible_fraction"] == pytest.approx(expected, abs=0.08)
        assert (box is not None) == (instance["visible_fraction"] >= 0.1)


def test_mask_of_layered_objects_fills_the_box(occlusion_cases):
    for instance, box, _, _ in occlusion_cases:
        if box is not None:
            x, y, width, height = coco.toBbox(instance["mask"])
            assert [x, y, x + width, y + height] == pytest.approx(box, abs=2)


def test_box_of_pin_between_pixel_rows_is_exact(tmp_path):
    wall = {"box": (3, 0.1, 3), "position": [0, 1.0501, 0]}  # the pin lies against it
    pin = {"class": "pin", "box": (0.4, 0.0002, 0.0002), "position": [0, 1, 0]}
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [wall, pin]))
    assert box == pytest.approx([40, 60, 120, 60], abs=0.51)


def test_box_of_sphere_bounds_the_mesh(tmp_path):
    trimesh.creation.icosphere(4, 0.2).export(tmp_path / "ball.ply")
    ball = {"class": "ball", "model": "ball.ply", "position": [0, 1, 0], "rotation": [30, 40, 50]}
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [ball]))
    radius = 200 * np.tan(np.arcsin(0.2))
    assert box == pytest.approx([80 - radius, 60 - radius, 80 + radius, 60 + radius], abs=0.1)


def test_label_file_without_visible_objects_is_empty(tmp_path):
    cube = {"box": (0.2, 0.2, 0.2)}
    objects = [
        {"box": (0.3, 0.01, 0.3), "position": [0, 1, 0]},
        cube | {"class": "hidden", "position": [0, 2, 0]},
        cube | {"class": "aside", "position": [3, 2, 0]},
        cube | {"class": "behind", "position": [0, -2, 0]},
        {"class": "sliver", "box": (0.2, 0.001, 0.2), "position": [0.212, 2, 0]},
        {"class": "leaving", "box": (0.2, 0.001, 0.2), "position": [-0.89, 2, 0]},
    ]
    assert read_label_boxes(render_scene(tmp_path, objects)) == [[]]
    lenient = render_scene(tmp_path / "lenient", objects, labels={"min_visible": 0})
    assert [class_id for class_id, _ in read_label_boxes(lenient)[0]] == [3, 4]


@pytest.mark.parametrize(("kind", "left"), [("visible", 80), ("full", 60)])
def test_box_with_flush_occluder_is_cut_only_if_visible(tmp_path, kind, left):
    plate = {"class": "plate", "box": (0.4, 1e-5, 0.4), "position": [0, 2, 0]}
    screen = {"box": (0.3, 0.2, 0.2), "position": [-0.15, 1.1, 0]}  # as tall in the image
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [plate, screen], labels={"box": kind}))
    assert box == pytest.approx([left, 40, 100, 80], abs=0.6)


def test_box_of_object_crossing_near_plane_bounds_its_pixels(tmp_path):
    rail = {"class": "rail", "box": (0.04, 4, 0.02), "position": [0.05, 0, -0.1]}
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [rail]))
    # Its far end is 2 m away, and its top face leaves the frame 0.3 m away.
    expected = [80 + 200 * 0.03 / 2, 60 + 200 * 0.09 / 2, 80 + 200 * 0.07 / 0.3, 120]
    assert box == pytest.approx(expected, abs=0.5)


def test_box_of_wedge_between_occluders_reaches_its_tip(tmp_path):
    plate = {"class": "plate", "box": (1, 1e-5, 0.4), "position": [0, 2, 0]}
    # Their edges cross at column 90, between two rows of pixel centres, and part by 1 in 7.
    occluders = [
        {
            "position": [0.05, 1, 0],
            "rotation": [0, 4 * side, 0],
            "children": [{"box": (1, 1e-5, 0.3), "position": [0, 0, 0.15 * side]}],
        }
        for side in (-1, 1)
    ]
    directory = render_scene(tmp_path, [plate, *occluders], labels={"min_visible": 0})
    [[(_, box)]] = read_label_boxes(directory)
    assert box[[0, 2]] == pytest.approx([30, 90], abs=1)


def test_box_of_frame_filling_object_is_the_frame(tmp_path):
    wall = {"class": "wall", "box": (50, 0.1, 50), "position": [0, 1, 0]}
    [[(_, box)]] = read_label_boxes(render_scene(tmp_path, [wall]))
    assert box == pytest.approx([0, 0, 160, 120], abs=0.01)


def test_box_of_split_or_translucent_object_is_single(tmp_path):
    half = {"box": (0.1, 1e-5, 0.1)}
    pair = [half | {"position": [-0.2, 0, 0]}, half | {"position": [0.2, 0, 0]}]
    glass = {"class": "glass", "box": (0.3, 1e-5, 0.1), "material": {"opacity": 0.1}}
    objects = [
        {"class": 0, "children": pair, "position": [0, 1, 0.2]},
        glass | {"position": [0, 1, 0]},
        {"box": (0.02, 0.01, 0.1), "position": [0, 0.5, 0]},
    ]
    [lines] = read_label_boxes(render_scene(tmp_path, objects))
    assert [class_id for class_id, _ in lines] == [0, 1]
    assert lines[0][1] == pytest.approx([30, 10, 130, 30], abs=0.1)
    assert lines[1][1] == pytest.approx([50, 50, 110, 70], abs=0.1)


def test_keypoints_and_depth_of_cube_match_the_geometry(tmp_path):
    points = {"front": [0.1, -0.1, 0], "back": [0, 0.1, 0], "far": [5, 0, 0]}
    cube = {"class": "cube", "box": (0.2,) * 3, "position": [0, 1.1, 0], "keypoints": points}
    directory = render_scene(tmp_path, [cube], depth=True)
    [record] = read_records(directory)
    assert record["instances"][0]["keypoints"] == [[100, 60, 2], [80, 60, 1], [0, 0, 0]]
    depth = np.asarray(Image.open(directory / "depth/train/000000.png")) * record["depth_step_m"]
    mask = masks.decode_mask(record["instances"][0]["mask"])
    assert depth[mask] == pytest.approx(1, abs=1e-4)
    assert mask.sum() == 40 * 40 and not depth[~mask].any()


def test_encode_cropped_mask_with_random_masks_matches_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(300):
        size = rng.integers(1, 7, 2)
        origin = rng.integers(0, size) * rng.integers(0, 2, 2)
        cropped_mask = rng.random((size - origin)[::-1]) < rng.choice([0, 0.5, 1])
        full_mask = np.zeros(size[::-1], np.uint8, order="F")
        full_mask[origin[1] :, origin[0] :] = cropped_mask
        encoded = masks.encode_cropped_mask(cropped_mask, origin, size)
        assert encoded["counts"] == coco.encode(full_mask)["counts"].decode()
