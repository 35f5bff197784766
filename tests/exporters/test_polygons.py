"""Masks as polygons and oriented boxes."""

import cv2
import numpy as np
import pytest
import shapely
import supervision as sv
from pycocotools import mask as coco

import synth
from synth.core.masks import decode_cropped_masks
from synth.dataset.yolo_format import parse_labels

SIZE = WIDTH, HEIGHT = 64, 48


def sample_masks(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        mask = np.zeros((HEIGHT, WIDTH), bool)
        left, right = np.sort(rng.integers(-20, WIDTH + 20, 2).clip(0, WIDTH - 1))
        top, bottom = np.sort(rng.integers(-20, HEIGHT + 20, 2).clip(0, HEIGHT - 1))
        window = mask[top : bottom + 1, left : right + 1]
        window[:] = rng.random(window.shape) < rng.choice([0.05, 0.5, 0.7, 0.9, 1])
        mask[bottom, right] = True
        yield mask


def keep_largest_component(mask):
    _, component_ids = cv2.connectedComponents(mask.astype(np.uint8))
    return component_ids == np.bincount(component_ids[mask]).argmax()


def draw_line(*points):
    """Return the mask of a line that is one pixel wide."""
    canvas = np.zeros((HEIGHT, WIDTH), np.uint8)
    return cv2.line(canvas, points[0], points[-1], 1).astype(bool)


def export_polygons(source, output_directory, format):
    content = (
        synth.export(source, output_directory, format=format).folder / "labels/train/a.txt"
    ).read_bytes()
    lines, errors = parse_labels(content)
    assert not errors
    assert all(0 <= value <= 1 for line in lines for value in line.polygon)
    return [np.reshape(line.polygon, (-1, 2)) * SIZE for line in lines]


def read_supervision_masks(output_directory):
    paths = (
        output_directory / "images/train",
        output_directory / "labels/train",
        output_directory / "data.yaml",
    )
    return sv.DetectionDataset.from_yolo(*map(str, paths))[0][2].mask


def test_decode_cropped_masks_equals_pycocotools():
    expected = [*sample_masks(200), np.ones((HEIGHT, WIDTH), bool), np.zeros((HEIGHT, WIDTH), bool)]
    rles = [coco.encode(np.asfortranarray(mask, dtype=np.uint8)) for mask in expected]
    actual = decode_cropped_masks([rle | {"counts": rle["counts"].decode()} for rle in rles])
    for mask, (cropped_mask, (left, top)) in zip(expected, actual, strict=True):
        assert np.array_equal(
            cropped_mask.T, mask[top:, left:][: cropped_mask.shape[1], : cropped_mask.shape[0]]
        )
        assert cropped_mask.sum() == mask.sum()


def test_export_yolo_seg_single_component_with_holes_or_thin_is_exact(make_mask_dataset, tmp_path):
    thin = [
        draw_line((0, 0)),
        draw_line((63, 47)),
        draw_line((3, 9), (40, 9)),
        draw_line((5, 0), (5, 47)),
    ]
    thin += [draw_line((2, 2), (20, 20)), draw_line((2, 20), (20, 2)), draw_line((1, 1), (60, 30))]
    expected = [*thin, *map(keep_largest_component, sample_masks(150))]
    polygons = export_polygons(make_mask_dataset(expected), tmp_path / "out", "yolo-seg")
    assert np.array_equal(read_supervision_masks(tmp_path / "out"), expected)
    for mask, polygon in zip(expected, polygons, strict=True):
        truncated = cv2.fillPoly(np.zeros(mask.shape, np.uint8), [polygon.astype(np.int32)], 1)
        assert np.array_equal(truncated, mask)


def test_export_yolo_seg_several_components_adds_only_short_bridges(make_mask_dataset, tmp_path):
    disconnected = np.zeros((HEIGHT, WIDTH), bool)
    disconnected[10:30, 5:20] = disconnected[10:30, 25:50] = disconnected[35:40, 30:35] = True
    disconnected[15:25, 30:45] = False
    expected = [disconnected, *sample_masks(60)]
    export_polygons(make_mask_dataset(expected), tmp_path / "out", "yolo-seg")
    actual = read_supervision_masks(tmp_path / "out")
    assert all(filled[mask].all() for mask, filled in zip(expected, actual, strict=True))
    assert actual[0].sum() - disconnected.sum() == 5 + 5


def draw_bar(centre, size, angle):
    corners = cv2.boxPoints((centre, size, angle))
    columns, rows = np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5)
    return shapely.contains_xy(shapely.Polygon(corners), columns, rows)


@pytest.mark.parametrize("angle", [0, 20, 45, 70, 90, 150])
def test_export_yolo_obb_rotated_bar_has_its_size_and_angle(make_mask_dataset, tmp_path, angle):
    [corners] = export_polygons(
        make_mask_dataset([draw_bar((32, 24), (40, 8), angle)]), tmp_path / "o", "yolo-obb"
    )
    short, long = sorted(np.diff(corners[:3], axis=0), key=np.linalg.norm)
    assert np.linalg.norm([short, long], axis=1) == pytest.approx([8.75, 40.75], abs=0.8)
    assert short @ long == pytest.approx(0, abs=0.01)
    assert np.sin(np.arctan2(long[1], long[0]) - np.radians(angle)) == pytest.approx(0, abs=0.03)


def test_export_yolo_obb_at_image_edge_stays_inside_and_fits(make_mask_dataset, tmp_path):
    rng = np.random.default_rng(1)
    expected = [draw_bar(rng.uniform(0, SIZE), (44, 10), rng.uniform(0, 180)) for _ in range(200)]
    boxes = export_polygons(make_mask_dataset(expected), tmp_path / "out", "yolo-obb")
    for mask, corners in zip(expected, boxes, strict=True):
        box, (rows, columns) = shapely.Polygon(corners), np.nonzero(mask)
        refitted = shapely.oriented_envelope(box)  # which is what trainers learn
        assert shapely.intersects_xy(box, columns + 0.5, rows + 0.5).mean() > 0.75
        assert shapely.intersects_xy(refitted, columns + 0.5, rows + 0.5).mean() > 0.85
        assert box.area < 2 * mask.sum()  # a corner of the bar is a triangle


def test_export_yolo_obb_single_pixel_has_unit_box(make_mask_dataset, tmp_path):
    [corners] = export_polygons(
        make_mask_dataset([draw_line((63, 0))]), tmp_path / "out", "yolo-obb"
    )
    assert sorted(corners.round(3).tolist()) == [[63, 0], [63, 1], [64, 0], [64, 1]]
