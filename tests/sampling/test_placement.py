"""`count` is met without overlap, or else is refused or reported."""

from itertools import combinations

import numpy as np
import pytest
import trimesh
from click.testing import CliRunner
from shapely import MultiPoint

import synth
from synth import SynthError
from synth.cli import main
from synth.sampling.packing import PackingProblem
from tests.support import create_converted_job, read_records, write_scene

CUBE = {"class": "cube", "box": (0.1, 0.1, 0.1)}
GRID_3X3 = [[-0.1, 0.1], [-0.1, 0.1], 0.05]
TOP_CAMERA = {"position": [0, -0.05, 0.6], "look_at": [0, 0, 0], "resolution": [160, 120]}


def sample_frames(directory, objects, frame_count=6, **settings):
    job = create_converted_job(write_scene(directory, objects, **settings))
    return [job.sample_frame(index) for index in range(frame_count)]


def assert_disjoint_footprints(placements):
    footprints = [
        MultiPoint(each.compute_world_vertices()[:, :2]).convex_hull for each in placements
    ]
    for first, second in combinations(footprints, 2):
        assert first.intersection(second).area < 1e-5 * first.area


def get_positions(frame):
    return np.array([instance.world_from_model[:3, 3] for instance in frame.instances])


def count_in_view(frame):
    camera_from_world = np.linalg.inv(frame.camera.world_from_cam)
    points = get_positions(frame) @ camera_from_world[:3, :3].T + camera_from_world[:3, 3]
    image_xy = frame.camera.pinhole.project(points)
    return int(((image_xy > -5) & (image_xy < (165, 125))).all(axis=1).sum())


@pytest.mark.parametrize("rotation", [[0, 0, 0], [0, 0, [0, 360]]], ids=["fixed", "random"])
def test_count_equal_to_capacity_places_every_copy(tmp_path, rotation):
    entry = CUBE | {"count": 9, "position": GRID_3X3, "rotation": rotation}
    for frame in sample_frames(tmp_path, [entry]):
        assert (len(frame.instances), frame.unplaced_counts) == (9, {})
        assert abs(get_positions(frame)[:, :2]).max() <= 0.1
        assert_disjoint_footprints(frame.placements)


def test_count_shared_by_two_entries_in_one_range_has_no_overlap(tmp_path):
    entry = CUBE | {"count": 4, "position": [[-0.12, 0.12], [-0.12, 0.12], 0]}
    tray = {"position": [0, 0, 0], "children": [entry, entry | {"class": "other"}]}
    frames = sample_frames(tmp_path, [tray])
    for frame in frames:
        assert len(frame.instances) == 8
        assert_disjoint_footprints(frame.placements)
    assert len({get_positions(frame).tobytes() for frame in frames}) == len(frames)


def test_count_inside_labelled_tray_places_every_copy(tmp_path):
    tray = {"class": "tray", "box": (0.4, 0.4, 0.2), "position": [0, 0, 0]}
    for frame in sample_frames(tmp_path, [tray, CUBE | {"count": 8, "position": GRID_3X3}]):
        assert len(frame.instances) == 9
        assert_disjoint_footprints(frame.placements[1:])


@pytest.mark.parametrize("is_nested", [False, True])
def test_count_minimum_over_capacity_is_refused_with_capacity(tmp_path, is_nested):
    entry = CUBE | {"count": [12, 20], "position": GRID_3X3}
    if is_nested:
        entry = {"chance": 0.01, "one_of": [CUBE, entry]}
    with pytest.raises(SynthError, match=r"scene.yaml: objects\[0\].* at least 12.* room for 9 "):
        synth.render(write_scene(tmp_path, [entry]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_count_maximum_over_capacity_is_counted(tmp_path):
    frames = sample_frames(tmp_path, [CUBE | {"count": [9, 14], "position": GRID_3X3}], 20)
    assert {len(frame.instances) for frame in frames} == {9}
    assert {frame.unplaced_counts.get("objects[0]", 0) for frame in frames} == set(range(6))


def test_render_with_shortfall_reports_it(tmp_path):
    entry = CUBE | {"count": [9, 14], "position": GRID_3X3}
    scene = write_scene(tmp_path, [entry], frames=3, camera=TOP_CAMERA)
    outcome = CliRunner().invoke(main, ["render", str(scene), "--out", str(tmp_path / "out")])
    assert outcome.exit_code == 0
    total = sum(
        record.get("unplaced", {}).get("objects[0]", 0) for record in read_records(tmp_path / "out")
    )
    assert f"No room for {total} copies" in outcome.output
    assert f"objects[0]: {total}" in outcome.output


@pytest.mark.parametrize("environment", ["plain", {"clutter": 0}], ids=["plain", "random"])
@pytest.mark.parametrize(("count", "has_room"), [(15, True), (80, False)])
def test_scattered_copies_are_in_view_or_counted(tmp_path, environment, count, has_room):
    entry = {"class": "block", "box": (0.08, 0.06, 0.03), "count": count}
    for frame in sample_frames(tmp_path, [entry], 3, camera=TOP_CAMERA, environment=environment):
        unplaced_count = frame.unplaced_counts.get("objects[0]", 0)
        assert len(frame.instances) == count
        assert (unplaced_count == 0) == has_room
        assert count_in_view(frame) >= count - unplaced_count


@pytest.mark.parametrize(
    ("placement", "environment"),
    [
        ({}, "plain"),
        ({}, {"clutter": 0, "held": 0, "stacked": 0}),
        ({"position": [[-0.1, 0.1], [-0.1, 0.1], 0]}, "plain"),
    ],
    ids=["plain", "random", "position"],
)
def test_zero_thickness_sheets_do_not_overlap(tmp_path, placement, environment):
    vertices = [[0, 0, 0], [0.08, 0, 0], [0.08, 0.05, 0], [0, 0.05, 0]]
    trimesh.Trimesh(vertices, [[0, 1, 2], [0, 2, 3]]).export(tmp_path / "sheet.stl")
    sheet = {"class": "sheet", "model": "sheet.stl"}
    objects = [sheet | {"position": [0, 0, 0]}, sheet | {"count": 5} | placement]
    for frame in sample_frames(tmp_path, objects, 20, environment=environment):
        assert len(frame.placements) == 6
        assert_disjoint_footprints(frame.placements)


@pytest.mark.parametrize("seed", range(30))
def test_packing_random_boxes_respects_spans_and_has_no_overlap(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 40)
    bounds = rng.uniform(0.05, 0.3, (count, 2, 3)) * [[-1], [1]]
    span = rng.uniform(0, 1, (2, 3)) * [[-1], [1]] * [1, 1, seed % 2]
    problem = PackingProblem(bounds, np.tile(span, (count, 1, 1)), np.zeros(count, int))
    sampled = problem.remove_overlapping(rng.uniform(*span, (count, 3)))
    for positions in (problem.fill_gaps(sampled, rng), problem.pack(np.ones(count, bool), rng)):
        is_placed = ~np.isnan(positions[:, 0])
        assert is_placed.any()
        assert ((span[0] <= positions) & (positions <= span[1]))[is_placed].all()
        for first, second in combinations((bounds + positions[:, None])[is_placed], 2):
            assert (np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])).min() < 1e-5


@pytest.mark.parametrize("grid_shape", [(7, 1, 1), (5, 4, 1), (3, 4, 2)])
def test_packing_equal_boxes_reaches_grid_capacity(grid_shape):
    count = np.prod(grid_shape) + 3
    bounds = np.tile([[0.0, 0, 0], [0.3, 0.2, 0.1]], (count, 1, 1))
    spans = bounds * (np.array(grid_shape) - 1)
    problem = PackingProblem(bounds, spans, np.zeros(count, int))
    positions = problem.pack(np.ones(count, bool), np.random.default_rng(0))
    assert np.isnan(positions[:, 0]).sum() == 3
