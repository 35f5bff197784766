"""Applies a `FrameSpec` to the Blender scene."""

import math
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import bpy
import numpy as np
from mathutils import Matrix

from synth.blender.environment import EnvironmentBuilder, TextureSlot
from synth.blender.materials import (
    VERTEX_COLOURS,
    ShaderVariant,
    add_metal_shader,
    add_plastic_shader,
    create_material,
    set_object_material_values,
)
from synth.blender.meshes import (
    add_attribute,
    add_object,
    build_mesh,
    fill_mesh,
    set_ray_visibility,
    set_render_visibility,
)
from synth.core.camera import Camera
from synth.core.frame_spec import (
    SCENERY_ID,
    EnvironmentSpec,
    FrameSpec,
    MaterialOverride,
    Placement,
)
from synth.core.geometry import make_scaling
from synth.procedural.meshes import DistractorMesh, concatenate_meshes

_OPENCV_FROM_BLENDER_CAM = make_scaling([1, -1, -1])
_SENSOR_WIDTH_MM = 36
_MIN_MATTE_ROUGHNESS = 0.5
_SIDE_IRRADIANCE_FRACTION = 0.4
_PRINT_PX = 256
_MAX_SMOOTH_ANGLE_RAD = math.radians(38)
# The print texture is projected obliquely, so that no face of a box gets degenerate UVs.
_PRINT_UV_FROM_MESH = np.array([[0.3, -0.3, 0], [0.18, 0.18, -0.36]]).T


def _apply_camera(scene: Any, camera: Camera) -> None:
    """Set Blender's camera to the undistorted pinhole canvas of `camera`."""
    pinhole = camera.lens.canvas
    world_from_cam = camera.world_from_cam @ _OPENCV_FROM_BLENDER_CAM
    scene.camera.matrix_world = Matrix(world_from_cam.tolist())
    scene.render.resolution_x, scene.render.resolution_y = pinhole.width, pinhole.height
    pixel_height = pinhole.fx / pinhole.fy
    scene.render.pixel_aspect_x = max(1, 1 / pixel_height)  # Blender requires at least 1
    scene.render.pixel_aspect_y = max(1, pixel_height)
    data = scene.camera.data
    data.sensor_fit = "HORIZONTAL"
    data.sensor_width = _SENSOR_WIDTH_MM
    data.lens = pinhole.fx / pinhole.width * _SENSOR_WIDTH_MM
    centre_x, centre_y = pinhole.centre_xy
    data.shift_x = 0.5 - centre_x / pinhole.width
    data.shift_y = (centre_y - pinhole.height / 2) / pinhole.width * pixel_height
    data.clip_start, data.clip_end = camera.near_m, camera.far_m


class _DistractorMaterial(IntEnum):
    MATTE, GLOSSY, METAL, PRINTED = range(4)


def _select_distractor_material(override: MaterialOverride) -> _DistractorMaterial:
    if override.shader:
        return _DistractorMaterial.PRINTED
    if override.metal:
        return _DistractorMaterial.METAL
    is_matte = (override.roughness or 0) > _MIN_MATTE_ROUGHNESS
    return _DistractorMaterial.MATTE if is_matte else _DistractorMaterial.GLOSSY


class _DistractorBatch:
    """All of a frame's procedural distractors, as one mesh that is refilled for each frame."""

    def __init__(self) -> None:
        self._mesh = bpy.data.meshes.new("clutter")
        self._object = add_object(self._mesh)
        self._object.pass_index = SCENERY_ID
        self._print_slot = TextureSlot(_PRINT_PX)
        for kind in _DistractorMaterial:
            self._mesh.materials.append(self._build_material(kind))

    def _build_material(self, kind: _DistractorMaterial) -> Any:
        material, graph = create_material()
        colour, roughness = graph.add_node("VertexColor", layer_name=VERTEX_COLOURS).outputs
        if kind == _DistractorMaterial.PRINTED:
            uvs = graph.add_node("Attribute", attribute_name="print").outputs["Vector"]
            self._print_node = graph.add_node("TexImage", {"Vector": uvs}, extension="MIRROR")
            colour = self._print_node.outputs[0]
        if kind in (_DistractorMaterial.MATTE, _DistractorMaterial.PRINTED):
            shader = graph.add_output("BsdfDiffuse", {"Color": colour})
        else:
            add_shader = (
                add_metal_shader if kind == _DistractorMaterial.METAL else add_plastic_shader
            )
            shader = add_shader(graph, colour, roughness)
        # A diffuse ray ends here, at an emission that estimates the reflected light.
        irradiance = graph.add_node("ObjectInfo").outputs["Color"]
        radiance = graph.add_vector_math("MULTIPLY", colour, irradiance)
        emission = graph.add_output("Emission", {"Color": radiance})
        is_diffuse_ray = graph.add_node("LightPath").outputs["Is Diffuse Ray"]
        shader = graph.mix_shaders(is_diffuse_ray, shader, emission)
        graph.add_node("OutputMaterial", {"Surface": shader})
        material.cycles.emission_sampling = "NONE"
        return material

    def set_placements(self, placements: Sequence[Placement], environment: EnvironmentSpec) -> None:
        if self._mesh.vertices:
            self._mesh.clear_geometry()
        if not placements:
            return
        if environment.distractor_texture:
            self._print_node.image = self._print_slot.load_texture(environment.distractor_texture)
        self._object.color = (*[environment.brightness * _SIDE_IRRADIANCE_FRACTION] * 3, 1)
        mesh = self._mesh
        geometry = [(entry.compute_world_vertices(), entry.mesh.triangles) for entry in placements]
        fill_mesh(mesh, *concatenate_meshes(geometry))
        overrides = [placement.material_override for placement in placements]
        slots = np.array([_select_distractor_material(entry) for entry in overrides], np.int32)
        colours = np.array([(*(entry.rgb or ()), entry.roughness) for entry in overrides], "f4")
        # Blue and roughness give each distractor a pseudo-random UV offset.
        uvs = [
            placement.mesh.vertices @ _PRINT_UV_FROM_MESH + colour[2:] * 97
            for placement, colour in zip(placements, colours, strict=True)
        ]
        triangle_counts = [len(placement.mesh.triangles) for placement in placements]
        vertex_colours = colours.repeat([*map(len, uvs)], axis=0)
        add_attribute(mesh, "material_index", "INT", "FACE", slots.repeat(triangle_counts))
        add_attribute(mesh, VERTEX_COLOURS, "FLOAT_COLOR", "POINT", vertex_colours)
        add_attribute(mesh, "print", "FLOAT2", "POINT", np.concatenate(uvs).astype(np.float32))
        mesh.update(calc_edges=True)
        mesh.set_sharp_from_angle(angle=_MAX_SMOOTH_ANGLE_RAD)


class SceneBuilder:
    """Owns the Blender scene. Objects are pooled by mesh and shader variant, and reused."""

    def __init__(self) -> None:
        self._scene = bpy.context.scene
        self._scene.camera = add_object(bpy.data.cameras.new("camera"))
        self._environment = EnvironmentBuilder()
        self._distractors = _DistractorBatch()
        self._object_pools: dict[tuple[str, ShaderVariant], list[Any]] = defaultdict(list)

    def apply_frame(self, frame: FrameSpec) -> None:
        self._scene.cycles.seed = frame.noise_seed
        _apply_camera(self._scene, frame.camera)
        self._place_models(
            [entry for entry in frame.placements if not isinstance(entry.mesh, DistractorMesh)]
        )
        distractors = [
            entry for entry in frame.placements if isinstance(entry.mesh, DistractorMesh)
        ]
        self._distractors.set_placements(distractors, frame.environment)
        canvas = frame.camera.lens.canvas
        self._environment.apply_environment(frame.environment, (canvas.width, canvas.height))

    def _place_models(self, placements: list[Placement]) -> None:
        used_counts: dict[tuple[str, ShaderVariant], int] = defaultdict(int)
        for placement in placements:
            variant = ShaderVariant.from_override(placement.material_override)
            key = placement.mesh.path.name, variant
            pool = self._object_pools[key]
            if used_counts[key] == len(pool):
                data = pool[0].data if pool else _pin_mesh(build_mesh(placement.mesh, variant))
                pool.append(add_object(data))
            blender_object = pool[used_counts[key]]
            used_counts[key] += 1
            blender_object.matrix_world = Matrix(placement.world_from_mesh.tolist())
            blender_object.pass_index = placement.pass_id
            override = placement.material_override
            set_object_material_values(blender_object, override.rgb, override.roughness)
        for key, pool in self._object_pools.items():
            for index, blender_object in enumerate(pool):
                set_render_visibility(blender_object, index < used_counts[key])


def _pin_mesh(data: Any) -> Any:
    """Give a mesh two invisible users, so that Cycles builds its BVH only once.

    Cycles merges a mesh with one user into the top-level BVH, which it rebuilds whenever anything
    moves, and unloads a mesh with none.
    """
    for _ in range(2):
        holder = add_object(data)
        holder.name = "keeps a mesh loaded"
        set_ray_visibility(holder, False)
    return data
