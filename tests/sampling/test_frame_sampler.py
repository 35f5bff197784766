from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from skimage.color import rgb2hsv

import synth
from synth.core.colour import linear_to_srgb
from synth.core.geometry import compute_bounds
from synth.sampling.frame_sampler import GENERATOR_VERSION
from synth.sampling.object_group import collect_vertices
from tests.support import create_converted_job, read_images, read_label_boxes, write_scene


@pytest.fixture(scope="module")
def scara():
    return create_converted_job("scara_cell")


def test_scara_scene_by_default_has_the_paper_settings(scara):
    scene = scara.scene
    assert (scene.frames, scene.camera.resolution, scene.format) == (36_000, (1920, 1080), "png")
    digits = [f"digit_{number}" for number in range(1, 5)]
    assert scene.class_names == [*digits, "blue_cube", "red_cube", "empty_cube", "grey_cube"]


def test_scara_frames_by_default_balance_classes_and_include_empty_ones(scara):
    frames = [scara.sample_frame(index) for index in range(300)]
    counts = Counter(item.class_id for frame in frames for item in frame.instances)
    assert len(counts) == 8 and min(counts.values()) > 0.8 * max(counts.values())
    assert 5 < sum(not frame.instances for frame in frames) < 45
    environments = [frame.environment for frame in frames]
    assert len({item.hdri for item in environments}) == 8 and {
        len(item.lamps) for item in environments
    } == {0, 1, 2}
    assert np.ptp([item.exposure_ev for item in environments]) > 0.9


def test_sample_frame_for_this_generator_version_matches_recorded_values(scara):
    """If a change to sampling fails this test, increment `GENERATOR_VERSION`."""
    frame = scara.sample_frame(1234)
    summary = [
        *frame.camera.world_from_cam[:3, 3],
        sum(placement.world_from_mesh.sum() for placement in frame.placements),
        frame.environment.exposure_ev,
    ]
    assert GENERATOR_VERSION == 4
    assert summary == pytest.approx([0.178483, 0.42048, 1.476765, 76.291873, -0.306975], abs=1e-5)


@pytest.mark.parametrize("size", [0.005, 50])
def test_camera_with_any_model_size_frames_the_model(tmp_path, size):
    part = {"class": "part", "box": (size, size / 2, size / 3), "material": {"hsv": [0, 0, 0]}}
    scene = write_scene(tmp_path, [part], frames=10, camera={"resolution": [160, 120]})
    directory = synth.render(scene, tmp_path / "out").folder
    for image, [(_, box)] in zip(read_images(directory), read_label_boxes(directory), strict=True):
        assert (box[:2] > 1).all() and (box[2:] < [159, 119]).all() and max(box[2:] - box[:2]) > 20
        rows, columns = np.nonzero(image[..., 0] < 200)
        assert box == pytest.approx(
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=2
        )


def test_camera_with_orbit_ranges_stays_within_them(tmp_path):
    orbit = {"radius": [2, 3], "elevation": [-30, 20], "roll": [5, 15], "azimuth": [0, 90]}
    camera = {"look_at": [1, 2, 3], "orbit": orbit}
    job = create_converted_job(
        write_scene(tmp_path, [{"class": "a", "box": (1, 1, 1)}], camera=camera)
    )
    for pose in (job.sample_frame(index).camera.world_from_cam for index in range(50)):
        offset = pose[:3, 3] - [1, 2, 3]
        radius = np.linalg.norm(offset)
        horizontal = np.cross(pose[:3, 2], [0, 0, 1])
        assert 2 <= radius <= 3 and -30 <= np.degrees(np.arcsin(offset[2] / radius)) <= 20
        assert (offset[:2] >= 0).all() and pose[:3, 2] == pytest.approx(-offset / radius)
        assert (
            5 <= np.degrees(np.arccos(pose[:3, 0] @ horizontal / np.linalg.norm(horizontal))) <= 15
        )


def test_placement_on_scenery_rests_without_overlap(tmp_path):
    table = {"box": (1, 1, 0.1), "position": [0, 0, 0.7]}
    job = create_converted_job(
        write_scene(tmp_path, [table, {"class": "a", "box": (0.1,) * 3, "count": [2, 6]}])
    )
    counts = set()
    for frame in map(job.sample_frame, range(30)):
        cubes = [
            compute_bounds(collect_vertices([placement])) for placement in frame.placements[1:]
        ]
        counts.add(len(cubes))
        assert [cube[0, 2] for cube in cubes] == pytest.approx([0.75] * len(cubes), abs=1e-5)
        for item, other in combinations(cubes, 2):
            assert np.linalg.norm(item.mean(axis=0) - other.mean(axis=0)) >= 0.1 - 1e-6
    assert counts == {2, 3, 4, 5, 6}


def test_material_with_jitter_spans_its_range_and_wraps_the_hue(tmp_path):
    part = {
        "class": "a",
        "box": (1, 1, 1),
        "material": {"hsv": [0, 0.5, 0.5], "jitter": [10, 0.1, 0]},
    }
    job = create_converted_job(
        write_scene(tmp_path, [part | {"count": 1}], environment={"clutter": 0})
    )
    colours = np.array(
        [job.sample_frame(index).placements[0].material_override.rgb for index in range(200)]
    )
    hsv = rgb2hsv(linear_to_srgb(colours))
    hsv[:, 0] = (hsv[:, 0] + 0.5) % 1 - 0.5
    assert np.allclose(
        compute_bounds(hsv), [[-10 / 360, 0.4, 0.5], [10 / 360, 0.6, 0.5]], atol=0.005
    )
