"""Rebuilds the frames of `benchmarks.peer_plan` in plain Blender, for the peers to render.

Peers load synth's converted meshes, so they spend no time on importing, and the floor has one
colour. This module runs on Blender 4.2 and 5, and imports nothing from synth.
"""

import json
import math
from collections import Counter
from pathlib import Path

import bpy
import numpy as np
from mathutils import Matrix, Vector


def _create_material(surface):
    material = bpy.data.materials.new("surface")
    material.use_nodes = True
    inputs = material.node_tree.nodes["Principled BSDF"].inputs
    inputs["Base Color"].default_value = (*surface["rgb"], 1)
    for socket, key in (("Roughness", "roughness"), ("Metallic", "metal"), ("Alpha", "opacity")):
        inputs[socket].default_value = surface[key]
    return material


def _create_override_material():
    """Return a material that reads its colour and roughness from each object's RGBA colour."""
    material = bpy.data.materials.new("override")
    material.use_nodes = True
    tree = material.node_tree
    object_info = tree.nodes.new("ShaderNodeObjectInfo")
    shader = tree.nodes["Principled BSDF"]
    tree.links.new(object_info.outputs["Color"], shader.inputs["Base Color"])
    tree.links.new(object_info.outputs["Alpha"], shader.inputs["Roughness"])
    return material


def _load_mesh(path, override_material):
    """Load a cached mesh, with its own materials if `override_material` is None."""
    arrays = np.load(path)
    mesh = bpy.data.meshes.new("model")
    mesh.from_pydata(arrays["vertices"].tolist(), [], arrays["triangles"].tolist(), False)
    mesh.polygons.foreach_set("material_index", arrays["surface_of_triangle"].ravel())
    mesh.normals_split_custom_set_from_vertices(arrays["normals"])
    for surface in json.loads(arrays["surfaces"].item()):
        mesh.materials.append(override_material or _create_material(surface))
    return mesh


def _add_object(data):
    scene_object = bpy.data.objects.new(data.name, data)
    bpy.context.scene.collection.objects.link(scene_object)
    return scene_object


class PlanScene:
    """Creates every object that the plan needs once, and poses them for each frame."""

    def __init__(self, plan_path):
        self.frames = json.loads(Path(plan_path).read_text())
        scene = bpy.context.scene
        override_material = _create_override_material()
        self._objects_by_path = {}
        for frame in self.frames:
            counts = Counter(model["path"] for model in frame["models"])
            for model in frame["models"]:
                objects = self._objects_by_path.setdefault(model["path"], [])
                if not objects:
                    material = override_material if model["has_override"] else None
                    objects.append(_add_object(_load_mesh(model["path"], material)))
                while len(objects) < counts[model["path"]]:
                    objects.append(_add_object(objects[0].data))
        bpy.ops.mesh.primitive_plane_add(size=2)
        self._floor = bpy.context.object
        self._floor.data.materials.append(override_material)
        lamp_count = max(len(frame["lamps"]) for frame in self.frames)
        self._suns = [_add_object(bpy.data.lights.new("lamp", "SUN")) for _ in range(lamp_count)]
        scene.world = scene.world or bpy.data.worlds.new("world")
        scene.world.use_nodes = True
        tree = scene.world.node_tree
        self._hdri_node = tree.nodes.new("ShaderNodeTexEnvironment")
        tree.links.new(self._hdri_node.outputs[0], tree.nodes["Background"].inputs[0])
        scene.camera = scene.camera or _add_object(bpy.data.cameras.new("camera"))

    def apply_frame(self, frame):
        unused_objects = {path: list(objects) for path, objects in self._objects_by_path.items()}
        for model in frame["models"]:
            scene_object = unused_objects[model["path"]].pop(0)
            scene_object.hide_render = False
            scene_object.matrix_world = Matrix(model["matrix"])
            scene_object.color = model["rgb_roughness"]
            scene_object["category_id"] = model["category_id"]
        for objects in unused_objects.values():
            for scene_object in objects:
                scene_object.hide_render = True
        self._floor.matrix_world = Matrix(frame["floor"]["matrix"])
        self._floor.color = frame["floor"]["rgb_roughness"]
        for index, sun in enumerate(self._suns):
            sun.hide_render = index >= len(frame["lamps"])
        for sun, lamp in zip(self._suns, frame["lamps"], strict=False):
            sun.rotation_euler = Vector(lamp["direction"]).to_track_quat("Z", "Y").to_euler()
            sun.data.energy = lamp["strength"] * math.pi
            sun.data.angle = lamp["diameter_rad"]
        hdri_directory = Path(bpy.utils.system_resource("DATAFILES", path="studiolights/world"))
        hdri_path = str(hdri_directory / f"{frame['hdri']}.exr")
        self._hdri_node.image = bpy.data.images.load(hdri_path, check_existing=True)
        self._hdri_node.texture_mapping.rotation[2] = frame["hdri_rotation_rad"]
        scene = bpy.context.scene
        scene.render.resolution_x, scene.render.resolution_y = frame["resolution"]
        scene.camera.matrix_world = Matrix(frame["camera"])
        scene.camera.data.angle = frame["fov_rad"]
        scene.camera.data.clip_start = 0.001
