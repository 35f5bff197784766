"""Labels behind clear and cut-out surfaces, against the rendered image and known geometry."""

import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image

from synth.annotation.annotator import annotate_frame
from synth.annotation.ray_tracer import RayTracer
from synth.core import masks
from tests.support import (
    FRONT_CAMERA,
    create_converted_job,
    read_images,
    read_records,
    render_scene,
    write_scene,
)

# The camera's focal length is 200 px, so the plate spans columns 60 to 100 and rows 40 to 80.
RED = {"hsv": [0, 1, 0.8], "roughness": 1}
PLATE = {
    "class": "plate",
    "box": (0.2, 0.001, 0.2),
    "position": [0, 1.0005, 0],
    "material": RED,
    "keypoints": {"front": [0.05, -0.0005, 0.05], "far": [5, 0, 0]},
}
PLATE_BOX = [60, 40, 100, 80]
GLASS = {"preset": "glass", "roughness": 0}


def make_pane(material, distance_m=0.5, **keys):
    return {"box": (1, 0.003, 1), "position": [0, distance_m, 0], "material": material} | keys


def write_sheet(path, side_m, alpha=None, **material):
    """Write a square glTF sheet that faces the camera, with an alpha image and material keys."""
    corners = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    texture = None
    if alpha is not None:
        pixels = np.full((*alpha.shape, 4), (0, 160, 0, 0), np.uint8)
        pixels[..., 3] = alpha * 255
        texture = Image.fromarray(pixels)
    pbr = trimesh.visual.material.PBRMaterial(baseColorTexture=texture, metallicFactor=0.0)
    visual = trimesh.visual.TextureVisuals(uv=(corners[:, :2] + 1) / 2, material=pbr)
    sheet = trimesh.Trimesh(corners * side_m / 2, [(0, 1, 2), (0, 2, 3)], visual=visual)
    content = sheet.export(file_type="glb")
    json_size = struct.unpack_from("<I", content, 12)[0]
    document = json.loads(content[20 : 20 + json_size])
    document["materials"][0] |= material
    document["extensionsUsed"] = list(material.get("extensions", {}))
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    body = struct.pack("<I4s", len(text), b"JSON") + text + content[20 + json_size :]
    path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body)
    return path.name


def describe_transmissive(roughness):
    return {
        "pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": roughness},
        "extensions": {"KHR_materials_transmission": {"transmissionFactor": 1}},
    }


def render_frame(directory, objects, **settings):
    """Return the instances, the image and the depth in metres of a scene's first frame."""
    dataset = render_scene(directory, objects, depth=True, **settings)
    [record] = read_records(dataset)
    depth_m = np.asarray(Image.open(dataset / "depth/train/000000.png")) * record["depth_step_m"]
    return record["instances"], read_images(dataset)[0].astype(int), depth_m


def find_red_pixels(image):
    redness = image[..., 0] - image[..., 1]
    return redness > redness.max() * 0.4


def compute_box(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.fixture(scope="module")
def annotate(tmp_path_factory):
    """Return a function that annotates a scene without a render, and the scene's directory."""
    directory = tmp_path_factory.mktemp("unrendered")

    def annotate_objects(objects, **settings):
        job = create_converted_job(write_scene(directory, objects, camera=FRONT_CAMERA, **settings))
        frame = job.sample_frame(0)
        tracer = RayTracer.from_frame(frame, job.scene.labels.min_transmittance)
        # An id pass that shows scenery everywhere, as it does where a pane fills the frame.
        return annotate_frame(frame, np.ones((120, 160), int), job.scene.labels), tracer

    return annotate_objects, directory


@pytest.mark.parametrize(
    "panes",
    [
        [make_pane({"opacity": 0.3})],
        [make_pane(GLASS, distance_m) for distance_m in (0.3, 0.4, 0.5, 0.6, 0.7)],
    ],
    ids=["translucent", "five glass panes"],
)
def test_labels_behind_clear_panes_match_the_image(tmp_path, panes):
    [plate], image, depth_m = render_frame(tmp_path, [PLATE, *panes])
    assert compute_box(find_red_pixels(image)) == pytest.approx(PLATE_BOX, abs=1)
    assert plate["label_box"] == pytest.approx(PLATE_BOX, abs=0.2)
    assert plate["visible_fraction"] == 1
    assert plate["keypoints"] == [pytest.approx([90, 50, 2], abs=0.1), [0, 0, 0]]
    mask = masks.decode_mask(plate["mask"])
    assert mask.sum() == 40 * 40
    assert depth_m[mask] == pytest.approx(1, abs=1e-3)
    assert not depth_m[~mask].any()


@pytest.mark.parametrize("distortion", ["off", [-0.4, 0.2, 0, 0, 0]])
def test_labels_behind_a_thick_tilted_slab_follow_the_refraction(tmp_path, distortion):
    slab = {"box": (1, 0.15, 1), "position": [0, 0.6, 0], "rotation": [0, 0, 45], "material": GLASS}
    camera = FRONT_CAMERA | {"effects": {"distortion": distortion}}
    [plate], image, _ = render_frame(tmp_path, [PLATE, slab], camera=camera)
    is_red = find_red_pixels(image)
    assert abs(compute_box(is_red)[0] - PLATE_BOX[0]) > 6
    assert plate["label_box"] == pytest.approx(compute_box(is_red), abs=1.2)
    assert plate["full_box"] == plate["visible_box"]
    mask = masks.decode_mask(plate["mask"])
    assert (mask & is_red).sum() > 0.93 * (mask | is_red).sum()
    left, _, right, _ = plate["label_box"]
    x, _, flag = plate["keypoints"][0]
    assert (x, flag) == pytest.approx((left + 0.75 * (right - left), 2), abs=0.7)
    assert plate["visible_fraction"] > 0.98


def test_labels_inside_a_labelled_clear_box_cover_both_objects(tmp_path):
    outside, inside = trimesh.creation.box((0.4,) * 3), trimesh.creation.box((0.39,) * 3)
    inside.invert()
    (outside + inside).export(tmp_path / "case.stl")
    case = {"class": "case", "model": "case.stl", "position": [0, 1, 0], "material": GLASS}
    [plate, case], image, depth_m = render_frame(tmp_path, [PLATE, case])
    is_red = find_red_pixels(image)[20:100, 40:120]  # the walls mirror the plate
    assert plate["label_box"] == pytest.approx(np.add(compute_box(is_red), [40, 20] * 2), abs=1)
    assert case["label_box"] == pytest.approx([30, 10, 130, 110], abs=0.1)
    assert masks.decode_mask(case["mask"]).sum() == 100 * 100
    assert find_red_pixels(image)[masks.decode_mask(plate["mask"])].mean() > 0.9
    assert depth_m[60, 80] == pytest.approx(0.8, abs=1e-3)


def test_labels_of_and_behind_alpha_cutouts_follow_the_opaque_texels(tmp_path):
    y, x = np.mgrid[-1:1:128j, -1:1:128j]
    disc = write_sheet(tmp_path / "disc.glb", 0.2, np.hypot(x, y) < 0.5, alphaMode="MASK")
    rows, columns = np.indices((256, 256))
    is_wire = (rows % 32 < 6) | (columns % 32 < 6)
    fence = write_sheet(tmp_path / "fence.glb", 0.2, is_wire, alphaMode="BLEND")
    objects = [
        PLATE,
        {"class": "disc", "model": disc, "position": [-0.3, 1, 0]},
        {"model": fence, "position": [0.003, 0.7, 0.003]},
    ]
    [plate, disc], image, depth_m = render_frame(tmp_path, objects)
    assert disc["label_box"] == pytest.approx([10, 50, 30, 70], abs=0.6)
    assert disc["full_box"] == disc["visible_box"] and disc["visible_fraction"] == 1
    assert masks.decode_mask(disc["mask"]).sum() == pytest.approx(np.pi * 10**2, rel=0.05)
    assert (depth_m[:, :45] > 0).sum() == masks.decode_mask(disc["mask"]).sum()
    assert plate["label_box"] == pytest.approx(compute_box(find_red_pixels(image)), abs=1.5)
    assert plate["visible_fraction"] == pytest.approx(1 - is_wire.mean(), abs=0.08)
    assert np.median(depth_m[masks.decode_mask(plate["mask"])]) == pytest.approx(1, abs=1e-3)


def test_labels_behind_a_wire_fence_span_the_whole_part(tmp_path):
    offsets_m = np.arange(-0.1, 0.1, 0.0125) + 0.004
    wires = [
        trimesh.creation.box(extents).apply_translation(np.multiply(axis, offset_m))
        for extents, axis in (((0.002, 0.002, 0.3), (1, 0, 0)), ((0.3, 0.002, 0.002), (0, 0, 1)))
        for offset_m in offsets_m
    ]
    trimesh.util.concatenate(wires).export(tmp_path / "fence.stl")
    [plate], _, _ = render_frame(tmp_path, [PLATE, {"model": "fence.stl", "position": [0, 0.5, 0]}])
    assert plate["label_box"] == pytest.approx(PLATE_BOX, abs=0.5)
    assert plate["visible_fraction"] == pytest.approx((1 - 2 / 12.5) ** 2, abs=0.1)


@pytest.mark.parametrize(
    ("material", "settings"),
    [
        ({"preset": "glass", "roughness": 0.6}, {}),
        ({"opacity": 0.9}, {}),
        ({"opacity": 0.75}, {}),
        (GLASS, {"min_transmittance": 1}),
    ],
)
def test_annotate_frame_behind_an_obscuring_pane_reports_occlusion(annotate, material, settings):
    [plate], _ = annotate[0]([PLATE, make_pane(material)], labels=settings)
    assert plate.visible_box is None
    assert plate.full_box == pytest.approx(PLATE_BOX, abs=0.2)


@pytest.mark.parametrize(
    ("material", "is_visible"),
    [
        (describe_transmissive(0.05), True),
        (describe_transmissive(0.9), False),
        ({"pbrMetallicRoughness": {"baseColorFactor": [1, 1, 1, 0.3]}, "alphaMode": "BLEND"}, True),
        ({"pbrMetallicRoughness": {"baseColorFactor": [1, 1, 1, 0.3]}}, False),
    ],
)
def test_annotate_frame_behind_a_file_material_follows_that_material(
    annotate, material, is_visible
):
    annotate_objects, directory = annotate
    pane = {"model": write_sheet(directory / "pane.glb", 1, **material), "position": [0, 0.5, 0]}
    [plate], _ = annotate_objects([PLATE, pane])
    assert plate.visible_box == (pytest.approx(PLATE_BOX, abs=0.1) if is_visible else None)


def test_annotate_frame_behind_glass_keeps_occluders_borders_and_thin_wires(annotate):
    screen = {"box": (0.1, 0.001, 0.3), "position": [0.05, 0.8, 0]}
    wire = {"class": "wire", "box": (0.4, 0.0005, 0.0005), "position": [0, 1, 0.2]}
    leaving = PLATE | {"class": "leaving", "position": [-0.4, 1.0005, 0]}
    [plate, wire, leaving], _ = annotate[0]([PLATE, wire, leaving, screen, make_pane(GLASS)])
    assert plate.visible_box == pytest.approx([60, 40, 80, 80], abs=0.5)
    assert plate.full_box == pytest.approx(PLATE_BOX, abs=0.2)
    assert plate.visible_fraction == pytest.approx(0.5, abs=0.03)
    assert plate.keypoints[0] == pytest.approx((90, 50, 1), abs=0.1)
    assert wire.visible_box == pytest.approx([40, 20, 120, 20], abs=0.6)
    assert wire.visible_fraction == 1
    assert leaving.visible_box == pytest.approx([0, 40, 20, 80], abs=0.2)
    assert leaving.visible_fraction == pytest.approx(0.5, abs=0.03)


def test_annotate_frame_with_a_ghost_image_in_a_glass_ball_ignores_it(annotate):
    annotate_objects, directory = annotate
    trimesh.creation.icosphere(3, 0.04).export(directory / "ball.ply")
    ball = {"model": "ball.ply", "position": [0.14, 0.5, 0], "material": GLASS}
    [plate], tracer = annotate_objects([PLATE, ball])
    ball_xy = np.mgrid[120:152, 44:76].reshape(2, -1).T + 0.5
    assert any(plate.instance.pass_id in segments.pass_ids for segments in tracer.trace(ball_xy))
    assert plate.visible_box == pytest.approx(PLATE_BOX, abs=0.1)


def test_ray_tracer_without_a_see_through_surface_is_not_built(annotate):
    _, tracer = annotate[0]([PLATE, make_pane({"preset": "metal"})], environment={})
    assert tracer is None


def test_annotate_frame_behind_glass_bounds_objects_that_exceed_the_frame(annotate):
    wall = {"class": "wall", "box": (50, 0.1, 50), "position": [0, 3, 0]}
    rail = {"class": "rail", "box": (0.04, 4, 0.02), "position": [0.05, 0, -0.1]}
    behind = {"class": "behind", "box": (0.2, 0.2, 0.2), "position": [0, -1, 1]}
    [wall, rail, behind], _ = annotate[0]([wall, rail, behind, make_pane(GLASS, 0.1)])
    assert wall.visible_box == pytest.approx([0, 0, 160, 120], abs=0.01)
    # The rail's far end is 2 m away, and its top face leaves the frame 0.3 m away.
    expected_box = [80 + 200 * 0.03 / 2, 60 + 200 * 0.09 / 2, 80 + 200 * 0.07 / 0.3, 120]
    assert rail.visible_box == pytest.approx(expected_box, abs=0.7)
    assert behind.full_box is None


@pytest.mark.parametrize("roughness", [0.33, 0.5])
def test_annotate_frame_behind_slightly_rough_glass_finds_the_part(annotate, roughness):
    [plate], _ = annotate[0]([PLATE, make_pane(GLASS | {"roughness": roughness})])
    assert plate.visible_box == pytest.approx(PLATE_BOX, abs=0.2)


@pytest.mark.parametrize(("alpha", "is_visible"), [(0.01, False), (0.1, True)])
def test_render_with_nearly_transparent_sheet_labels_it_only_if_visible(
    tmp_path, alpha, is_visible
):
    pbr = {"baseColorFactor": [1, 0, 0, alpha]}
    model = write_sheet(tmp_path / "sheet.glb", 0.2, pbrMetallicRoughness=pbr, alphaMode="BLEND")
    objects = [{"class": "sheet", "model": model, "position": [0, 1, 0]}]
    instances, _, _ = render_frame(tmp_path, objects)
    assert any(instance["label_box"] for instance in instances) == is_visible
