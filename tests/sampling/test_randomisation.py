from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import trimesh
from scipy.optimize import linprog
from scipy.spatial import ConvexHull

from synth.blender.client import BlenderClient
from synth.core.geometry import transform_points
from synth.procedural.meshes import DistractorMesh
from synth.rendering.job import RenderJob
from synth.sampling.object_group import ObjectGroup
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS
from tests.support import write_scene

BRICK = {"class": "brick", "box": (0.08, 0.05, 0.03)}
CUBE = {"class": "cube", "box": (0.05, 0.05, 0.05)}


@pytest.fixture(scope="module")
def create_job():
    with BlenderClient() as blender:

        def create_converted_job(directory, objects, environment=None, **settings):
            scene = write_scene(directory, objects, environment=environment or {}, **settings)
            job = RenderJob(scene, Overrides(), NULL_PROGRESS)
            job.convert_assets(blender)
            return job

        yield create_converted_job


@pytest.fixture(scope="module")
def sample_frames(create_job):
    def sample_scene_frames(directory, objects, count, environment=None, **settings):
        job = create_job(directory, objects, environment, **settings)
        return [job.sample_frame(index) for index in range(count)]

    return sample_scene_frames


def list_instance_vertices(frame):
    """Return each instance's vertices in world coordinates."""
    placements_by_id = ObjectGroup(frame.placements).group_by_pass_id()
    return [placements_by_id[item.pass_id][0].compute_world_vertices() for item in frame.instances]


def list_distractors(frame):
    return [item for item in frame.placements if isinstance(item.mesh, DistractorMesh)]


def measure_overlap(first, second):
    """Return the radius of the largest sphere inside both convex hulls."""
    if (first.min(axis=0) > second.max(axis=0)).any() or (
        second.min(axis=0) > first.max(axis=0)
    ).any():
        return 0
    planes = np.vstack([ConvexHull(points).equations for points in (first, second)])
    sides = np.column_stack([planes[:, :3], np.ones(len(planes))])
    return linprog([0, 0, 0, -1], sides, -planes[:, 3], bounds=(None, None)).x[3]


def to_camera_frame(frame, points):
    return transform_points(np.linalg.inv(frame.camera.world_from_cam), points)


@pytest.fixture(scope="module")
def frames(sample_frames, tmp_path_factory):
    return sample_frames(tmp_path_factory.mktemp("default"), [BRICK, CUBE], 100)


def test_object_counts_by_default_vary_and_balance_classes(frames):
    counts = [len(frame.instances) for frame in frames]
    assert 0 < counts.count(0) < 12 and len(set(counts)) > 8
    classes = Counter(item.class_id for frame in frames for item in frame.instances)
    assert 0.85 < classes[0] / classes[1] < 1.18


def test_placement_by_default_is_in_view_at_varied_sizes(frames):
    projected = [
        f.camera.pinhole.project(to_camera_frame(f, points))
        for f in frames
        for points in list_instance_vertices(f)
    ]
    centres = np.array([corners.mean(axis=0) for corners in projected])
    assert ((centres > 0) & (centres < (640, 480))).all(axis=1).mean() > 0.9
    small, large = np.percentile([np.ptp(corners, axis=0).max() for corners in projected], [3, 99])
    assert small < 40 and large > 250


def test_placement_by_default_has_no_intersections(frames):
    for frame in frames[:30]:
        objects, others = (
            list_instance_vertices(frame),
            [item.compute_world_vertices() for item in list_distractors(frame)],
        )
        pairs = [*combinations(objects, 2), *((a, b) for a in objects for b in others)]
        assert all(measure_overlap(*pair) < 1e-6 for pair in pairs)
        assert all(points[:, 2].min() > -1e-7 for points in objects + others)


def test_placement_by_default_uses_every_support_type(frames):
    kinds, heights = Counter(), set()
    for frame in frames:
        tops = [item.compute_world_vertices()[:, 2].max() for item in frame.placements]
        for points in list_instance_vertices(frame):
            bottom, top = points[:, 2].min(), points[:, 2].max()
            is_level = np.isclose(points[:, 2], bottom, atol=1e-6).mean() == 0.5
            is_supported = bottom < 1e-6 or np.isclose(tops, bottom, atol=2e-4).any()
            assert is_supported or not is_level, "only a held object may lack a support"
            kinds["held" if not is_level else "stacked" if bottom > 1e-6 else "ground"] += 1
            heights |= {round(top - bottom, 4)} if is_level else set()
    assert heights == {0.03, 0.05, 0.08}
    assert min(kinds["held"], kinds["stacked"]) > 0.05 * kinds.total() < kinds["ground"] / 8


def test_distractors_by_default_are_in_front_of_and_behind_objects(frames):
    sides = Counter()
    for frame in frames:
        pinhole = frame.camera.pinhole
        centres = [
            to_camera_frame(frame, item.compute_world_vertices()).mean(axis=0)
            for item in list_distractors(frame)
        ]
        for points in (to_camera_frame(frame, points) for points in list_instance_vertices(frame)):
            corners = pinhole.project(points)
            for centre, xy in zip(
                centres, pinhole.project(np.reshape(centres, (-1, 3))), strict=True
            ):
                if (corners.min(axis=0) < xy).all() and (xy < corners.max(axis=0)).all():
                    sides[bool(centre[2] < points[:, 2].mean())] += 1
    assert min(sides[True], sides[False]) > 10
    assert len({item.mesh.mesh_id for frame in frames for item in list_distractors(frame)}) > 90


def test_distractors_with_a_cube_class_include_no_cube(sample_frames, frames, tmp_path):
    def count_cubes(frame_list):
        cube_count = 0
        for placement in (item for frame in frame_list for item in list_distractors(frame)):
            hull = trimesh.convex.convex_hull(placement.compute_world_vertices())
            if len(hull.vertices) <= 64:  # skip the slow test for round shapes
                sides = trimesh.bounds.oriented_bounds(hull, angle_digits=0)[1]
                cube_count += hull.volume > 0.9 * sides.prod() and sides.max() < 2 * sides.min()
        return cube_count

    trimesh.creation.icosphere(2, 0.03).export(tmp_path / "ball.stl")
    assert count_cubes(sample_frames(tmp_path, [{"class": "ball", "model": "ball.stl"}], 8)) > 0
    assert count_cubes(frames[:20]) == 0


def test_placement_with_count_and_orbit_radius_respects_both(sample_frames, tmp_path):
    camera = {"orbit": {"radius": [0.8, 1.0]}}
    for frame in sample_frames(tmp_path, [CUBE | {"count": 3}], 25, camera=camera):
        distances = [
            np.linalg.norm(to_camera_frame(frame, p).mean(axis=0))
            for p in list_instance_vertices(frame)
        ]
        assert len(distances) == 3 and 0.67 < min(distances) < max(distances) < 1.15


def test_placement_with_fixed_camera_is_on_top_of_the_table(sample_frames, tmp_path):
    table = {"box": (0.8, 0.6, 0.7), "position": [0, 0, 0.35]}
    camera = {"position": [0, -0.5, 1.2], "look_at": [0, 0, 0.7]}
    for frame in sample_frames(tmp_path, [table, BRICK | {"count": 4}], 12, camera=camera):
        top = frame.placements[0].compute_world_vertices()
        assert sum(points[:, 2].min() > 0.699 for points in list_instance_vertices(frame)) >= 3
        assert all(
            measure_overlap(top, item.compute_world_vertices()) < 1e-3
            for item in frame.placements[1:]
        )


def test_environment_with_features_disabled_omits_them(sample_frames, tmp_path):
    settings = {"clutter": 0, "patterns": False, "held": 0, "stacked": 0, "upright": 1, "empty": 0}
    for frame in sample_frames(tmp_path, [BRICK], 15, settings):
        environment = frame.environment
        assert (
            not (list_distractors(frame) or environment.background or environment.floor.texture)
            and frame.instances
        )
        heights = [
            (points[:, 2].min(), points[:, 2].max()) for points in list_instance_vertices(frame)
        ]
        assert np.allclose(heights, (0, 0.03), atol=1e-6)


def test_material_without_hsv_is_random_and_otherwise_from_the_palette(
    sample_frames, frames, tmp_path
):
    materials = [
        item.material_override for frame in frames for item in frame.placements if item.pass_id > 1
    ]
    assert len({item.rgb for item in materials}) == len(materials)
    assert {item.metal for item in materials} == {0, 1}
    entry = CUBE | {"material": {"hsv": [[0, 1, 1], [240, 1, 1]], "jitter": [0, 0, 0]}}
    projected = [item for frame in sample_frames(tmp_path, [entry], 5) for item in frame.placements]
    assert {item.material_override.rgb for item in projected if item.pass_id > 1} == {
        (1, 0, 0),
        (0, 0, 1),
    }


def measure_in_view_fraction(frames):
    """Return the fraction of the labelled objects whose centres are in the frame."""
    centres = [
        (f, to_camera_frame(f, points).mean(axis=0))
        for f in frames
        for points in list_instance_vertices(f)
    ]
    projected = [(f.camera.pinhole.project(centre[None])[0], centre[2]) for f, centre in centres]
    return np.mean([z > 0 and (xy > 0).all() and (xy < (640, 480)).all() for xy, z in projected])


def list_min_heights(frames):
    return np.array(
        [points[:, 2].min() for frame in frames for points in list_instance_vertices(frame)]
    )


@pytest.mark.parametrize("look_at", [[0, 0.5, 1], [0, 0, 1.5]], ids=["level", "upward"])
def test_placement_without_visible_ground_is_in_the_air(sample_frames, tmp_path, look_at):
    frames = sample_frames(tmp_path, [CUBE], 3, camera={"position": [0, 0, 1], "look_at": look_at})
    assert (
        measure_in_view_fraction(frames) > 0.9
        and sum(len(list_distractors(frame)) for frame in frames) > 15
    )


def test_ground_with_look_at_above_origin_moves_to_that_height(sample_frames, tmp_path):
    camera = {"position": [0, -0.4, 1.2], "look_at": [0, 0, 0.75]}
    frames = sample_frames(tmp_path, [CUBE], 3, {"clutter": 0}, camera=camera)
    assert measure_in_view_fraction(frames) > 0.9 and np.median(
        list_min_heights(frames)
    ) == pytest.approx(0.75)
    assert frames[0].environment.floor.world_from_square[2, 3] == pytest.approx(0.75, abs=1e-3)


@pytest.mark.parametrize(
    ("scenery", "height"),
    [
        ({"box": (1.2, 0.8, 0.7), "position": [2, 1, 0.35]}, 0.7),
        ({"box": (5, 4, 3), "position": [0, 0, 1.5]}, 0),
    ],
    ids=["table", "room"],
)
def test_placement_with_scenery_uses_tables_but_not_roofs(sample_frames, tmp_path, scenery, height):
    frames = sample_frames(tmp_path, [scenery, CUBE], 4, {"clutter": 0})
    assert np.median(list_min_heights(frames)) == pytest.approx(height, abs=1e-6)


def test_placement_between_thin_walls_does_not_intersect_them(sample_frames, tmp_path):
    walls = [{"box": (0.002, 1, 0.2), "position": [x, 0, 0.1]} for x in (-0.07, 0.07)]
    camera = {"position": [0, -0.1, 0.6], "look_at": [0, 0, 0]}
    for frame in sample_frames(
        tmp_path, [*walls, CUBE | {"count": 12}], 3, {"clutter": 0}, camera=camera
    ):
        for wall in frame.placements[:2]:
            assert all(
                measure_overlap(wall.compute_world_vertices(), item) < 1e-6
                for item in list_instance_vertices(frame)
            )


def test_resting_pose_of_marginally_stable_shapes_is_horizontal(sample_frames, tmp_path):
    boxes = [(0.001, 0.001, 0.1), (0.1, 0.001, 0.07), (0.02, 0.02, 0.1)]
    objects = [{"class": f"c{n}", "box": box, "count": 1} for n, box in enumerate(boxes)]
    [frame] = sample_frames(tmp_path, objects, 1, {"upright": 1, "held": 0, "stacked": 0})
    heights = sorted(np.ptp(points[:, 2]) for points in list_instance_vertices(frame))
    assert heights == pytest.approx([0.001, 0.001, 0.1], abs=1e-5)


@pytest.mark.parametrize("count", [{}, {"count": 1}], ids=["uncounted", "counted"])
def test_framing_with_mixed_class_sizes_shows_both(sample_frames, tmp_path, count):
    objects = [CUBE | count, {"class": "pallet", "box": (0.6, 0.6, 0.05)} | count]
    frames = sample_frames(tmp_path, objects, 20, {"clutter": 0})
    spans = {0: [], 1: []}
    for frame in frames:
        for item, points in zip(frame.instances, list_instance_vertices(frame), strict=True):
            projected = frame.camera.pinhole.project(to_camera_frame(frame, points))
            spans[item.class_id].append(np.ptp(projected, axis=0).max())
    assert measure_in_view_fraction(frames) > 0.9 and np.percentile(spans[1], 75) < 700
    assert count or (max(spans[0]) > 200 and 0.5 < len(spans[0]) / len(spans[1]) < 2)


def test_object_counts_over_triangle_budget_are_limited(sample_frames, tmp_path, monkeypatch):
    monkeypatch.setattr("synth.sampling.object_counts._TRIANGLE_BUDGET", 30)
    frames = sample_frames(
        tmp_path, [{"class": "heavy", "box": (0.1, 0.2, 0.33)}], 6, {"clutter": 0}
    )
    assert max(len(frame.instances) for frame in frames) == 2


def test_library_with_unpositioned_scenery_warns(create_job, tmp_path):
    objects = [CUBE, {"box": (1, 1, 1)}, {"box": (2, 2, 2), "count": 1}]
    warnings = create_job(tmp_path, objects).library.list_warnings()
    assert [warning.split()[0] for warning in warnings if "add 'position" in warning] == [
        "box_1x1x1.stl"
    ]


def test_placement_with_crowded_ranges_omits_excess_copies(sample_frames, tmp_path):
    entry = CUBE | {"count": 12, "position": [[0, 0.12], [0, 0.12], 0.025]}
    [frame] = sample_frames(tmp_path, [entry], 1, {"clutter": 0})
    assert 3 < len(frame.instances) < 10
    assert all(
        measure_overlap(*pair) < 1e-6 for pair in combinations(list_instance_vertices(frame), 2)
    )


def test_placement_of_a_sheet_leaves_a_gap(sample_frames, tmp_path):
    (tmp_path / "sheet.obj").write_text("v 0 0 0\nv .1 0 0\nv .1 0 .1\nv 0 0 .1\nf 1 2 3 4\n")
    objects = [{"box": (1, 1, 1), "position": [0, 0, 0]}, {"class": "a", "model": "sheet.obj"}]
    [frame] = sample_frames(
        tmp_path, objects, 1, {"clutter": 0, "held": 0, "stacked": 0, "empty": 0}
    )
    heights = list_instance_vertices(frame)[0][:, 2]
    assert np.ptp(heights) < 1e-6 and 1e-6 < (heights.min() + 0.5) % 1 < 1e-4


def test_placement_in_metres_and_inches_is_identical(sample_frames, tmp_path):
    placed = []
    for units, scale in (("m", 1), ("in", 1 / 0.0254)):
        washer = trimesh.creation.annulus(0.004, 0.008, 0.0016).apply_scale(scale)
        washer.export(tmp_path / f"{units}.stl")
        entry = {"class": "washer", "model": f"{units}.stl", "units": units, "count": 6}
        frames = sample_frames(tmp_path, [entry], 3, {"clutter": 2, "upright": 0})
        placed.append([item.world_from_model for frame in frames for item in frame.instances])
    assert np.allclose(*placed, atol=1e-5)


@pytest.mark.parametrize("decoys", [0, 0.35])
def test_distractor_colours_with_decoys_match_the_objects(sample_frames, tmp_path, decoys):
    ball = trimesh.creation.icosphere(1, 0.03)
    ball.visual.vertex_colors = (20, 200, 200)
    ball.export(tmp_path / "ball.ply")
    objects = [
        {"class": "ball", "model": "ball.ply"},
        CUBE | {"material": {"hsv": [300, 0.9, 0.8]}},
    ]
    frames = sample_frames(tmp_path, objects, 12, {"decoys": decoys})
    red, green, blue = np.transpose(
        [item.material_override.rgb for frame in frames for item in list_distractors(frame)]
    )
    for low, others in ((red, (green, blue)), (green, (red, blue))):
        fraction = np.mean(np.minimum(*others) > 15 * low)
        assert 0.08 < fraction < 0.3 if decoys else fraction < 0.02
