"""Render with the recipe of BlenderProc's BOP challenge example for Linemod, until a deadline.

Usage: python blenderproc_bop.py JOB, a JSON file of `models` (PLY files in millimetres),
`distractors`, `textures`, `intrinsics`, `resolution`, `distance`, `minutes` and `output_directory`.

Objects stand upright in a textured room, under a ceiling light and a point light. Each layout gets
25 views at 50 samples. The example's depth and BOP files are left out, which saves it time.
"""

import json
import sys
import time
from pathlib import Path

import bpy
import cv2
import numpy as np
from blenderproc_wheel import open_blenderproc

VIEWS_PER_LAYOUT = 25
SAMPLE_COUNT = 50
DISTRACTOR_COUNT = 9
WALL_POSES = [
    ((0, 0, 0), (0, 0, 0)),
    ((0, -2, 2), (-np.pi / 2, 0, 0)),
    ((0, 2, 2), (np.pi / 2, 0, 0)),
    ((2, 0, 2), (0, -np.pi / 2, 0)),
    ((-2, 0, 2), (0, np.pi / 2, 0)),
]


def load_model(path, category_id):
    [mesh_object] = bproc.loader.load_obj(path)
    mesh_object.set_scale([0.001] * 3)
    mesh_object.set_shading_mode("smooth")
    mesh_object.set_cp("category_id", category_id)
    return mesh_object


def sample_upright_pose(mesh_object):
    location = bproc.sampler.upper_region(
        room[:1], face_sample_range=[0.4, 0.6], min_height=1, max_height=4
    )
    mesh_object.set_location(location)
    mesh_object.set_rotation_euler([0, 0, np.random.uniform(0, 2 * np.pi)])


def sample_layout():
    visible_objects = [*parts, *np.random.choice(distractors, DISTRACTOR_COUNT, replace=False)]
    for mesh_object in parts + distractors:
        mesh_object.hide(mesh_object not in visible_objects)
        for name in ("Roughness", "Specular IOR Level"):
            mesh_object.get_materials()[0].set_principled_shader_value(name, np.random.uniform())
    ceiling_material.make_emissive(
        np.random.uniform(3, 6), emission_color=[*np.random.uniform(0.5, 1, 3), 1]
    )
    lamp.set_color(np.random.uniform(0.5, 1, 3))
    lamp.set_location(bproc.sampler.shell([0, 0, 0], 1, 1.5, 5, 89))
    texture = bproc.material.create_material_from_texture(np.random.choice(job["textures"]), "room")
    for wall in room:
        wall.replace_materials(texture)
    return bproc.object.sample_poses_on_surface(
        visible_objects, room[0], sample_upright_pose, min_distance=0.01, max_distance=0.2
    )


def sample_camera_pose(placed_objects, obstacles):
    while True:
        location = bproc.sampler.shell([0, 0, 0], *job["distance"], 5, 89)
        target = bproc.object.compute_poi(
            np.random.choice(placed_objects, min(10, len(placed_objects)), False)
        )
        roll = np.random.uniform(-np.pi / 4, np.pi / 4)
        rotation = bproc.camera.rotation_from_forward_vec(target - location, inplane_rot=roll)
        pose = bproc.math.build_transformation_mat(location, rotation)
        if bproc.camera.perform_obstacle_in_view_check(pose, {"min": 0.3}, obstacles):
            bproc.utility.reset_keyframes()
            return bproc.camera.add_camera_pose(pose)


job = json.loads(Path(sys.argv[1]).read_text())
deadline_s = time.monotonic() + 60 * job["minutes"]
output_directory = Path(job["output_directory"])
frame_index = 0
np.random.seed(0)
with open_blenderproc() as bproc:
    parts = [load_model(path, index + 1) for index, path in enumerate(job["models"])]
    distractors = [load_model(path, 0) for path in job["distractors"]]
    room = [
        bproc.object.create_primitive(
            "PLANE", scale=[2, 2, 1], location=location, rotation=rotation
        )
        for location, rotation in WALL_POSES
    ]
    ceiling_material = bproc.material.create("ceiling_material")
    bproc.object.create_primitive("PLANE", scale=[3, 3, 1], location=[0, 0, 10]).add_material(
        ceiling_material
    )
    lamp = bproc.types.Light()
    lamp.set_energy(200)
    bproc.camera.set_intrinsics_from_K_matrix(np.array(job["intrinsics"]), *job["resolution"])
    bproc.renderer.set_max_amount_of_samples(SAMPLE_COUNT)
    bproc.renderer.enable_segmentation_output("category_id", {"category_id": 0})
    bpy.context.scene.render.use_persistent_data = True
    while time.monotonic() < deadline_s:
        if frame_index % VIEWS_PER_LAYOUT == 0:
            placed_objects = sample_layout()
            obstacles = bproc.object.create_bvh_tree_multi_objects(placed_objects)
        sample_camera_pose(placed_objects, obstacles)
        passes = bproc.renderer.render()
        cv2.imwrite(str(output_directory / f"{frame_index:06}.png"), passes["colors"][0][..., ::-1])
        np.save(
            output_directory / f"{frame_index:06}.npy",
            passes["category_id_segmaps"][0].astype(np.uint8),
        )
        frame_index += 1
