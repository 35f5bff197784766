"""The Blender scene's world shader, HDRIs, lights and floor."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import bpy
import cv2
import numpy as np
from mathutils import Matrix, Vector
from numpy.random import Generator
from PIL import Image

from synth.blender.materials import (
    ShaderGraph,
    add_plastic_shader,
    create_material,
    create_packed_image,
)
from synth.blender.meshes import add_object, set_ray_visibility
from synth.core.colour import encode_srgb8
from synth.core.frame_spec import MAX_LAMPS, SCENERY_ID, EnvironmentSpec, Floor, Lamp, TextureSpec
from synth.core.geometry import Floats, Pixels
from synth.procedural.textures import generate_texture
from synth.utils.cache import CachedFile
from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically

_TEXTURED_HDRI_NAMES = ("city", "courtyard", "forest", "interior", "sunrise", "sunset")
_HORIZON_MEDIAN = 0.2
_MAX_HDRI_WIDTH_PX = 2048
_MIN_CROP_SCALE = 0.6
# Cycles rebuilds the world's importance map for every frame.
_IMPORTANCE_MAP_WIDTH = 256
_PATTERN_PX = 512


@dataclass(frozen=True)
class Panorama:
    image: Any
    mean_rgb: Floats  # the cosine-weighted mean over the upper hemisphere
    horizon: Pixels | None  # the sRGB band around the horizon, for `_TEXTURED_HDRI_NAMES` only


_panorama_cache: dict[Path, Panorama] = {}


def _read_panorama_pixels(image: Any) -> Floats:
    """Return `(height, width, 4)` linear RGBA, bottom row first."""
    pixels = np.empty((image.size[1], image.size[0], 4), dtype=np.float32)
    image.pixels.foreach_get(pixels.ravel())
    image.buffers_free()
    return pixels


def convert_panorama(hdri_path: Path, output_path: Path) -> None:
    """Write a user's HDRI to `output_path`, downscaled so that Cycles can load it every frame."""
    image = bpy.data.images.load(str(hdri_path))
    width, height = image.size
    if not width:
        raise SynthError(f"{hdri_path} is corrupt, or not an HDRI. Remove it, or save it again.")
    if abs(width / height - 2) > 0.05:
        raise SynthError(
            f"{hdri_path} is {width}x{height}; expected an aspect ratio of 2:1. "
            "Use an equirectangular panorama."
        )
    size = min(width, _MAX_HDRI_WIDTH_PX), min(height, _MAX_HDRI_WIDTH_PX // 2)
    pixels = cv2.resize(_read_panorama_pixels(image), size, interpolation=cv2.INTER_AREA)
    bpy.data.images.remove(image)
    bgr = np.nan_to_num(pixels[::-1, :, 2::-1], posinf=0).clip(min=0)
    write_atomically(output_path, cv2.imencode(".hdr", bgr)[1].tobytes(), durable=True)


def load_panorama(source: str | CachedFile) -> Panorama:
    """Return a converted HDRI file, or the built-in HDRI named `source`. Results are cached."""
    built_in_directory = Path(bpy.utils.system_resource("DATAFILES", path="studiolights/world"))
    path = source.path if isinstance(source, CachedFile) else built_in_directory / f"{source}.exr"
    if path not in _panorama_cache:
        image = bpy.data.images.load(str(path))
        pixels = _read_panorama_pixels(image)
        height = len(pixels)
        elevation = (np.arange(height // 2, height) + 0.5) / height * np.pi - np.pi / 2
        rows = pixels[height // 2 :].mean(axis=1)[:, :3]
        mean_rgb = np.average(rows, axis=0, weights=np.sin(2 * elevation)).clip(min=1e-6)
        horizon = None
        if source in _TEXTURED_HDRI_NAMES:
            band = pixels[height * 3 // 4 : height // 8 : -1, :, :3]
            band = band * np.float32(_HORIZON_MEDIAN / np.median(band[::8, ::8]))
            horizon = encode_srgb8(band / (1 + band), 0.3)
        _panorama_cache[path] = Panorama(image, mean_rgb, horizon)
    return _panorama_cache[path]


def sample_panorama_crop(rng: Generator, side_px: int) -> Pixels:
    """Return a square crop of a built-in HDRI. These are the only photos that every user has."""
    horizon = load_panorama(_TEXTURED_HDRI_NAMES[rng.integers(len(_TEXTURED_HDRI_NAMES))]).horizon
    assert horizon is not None
    height, width = rng.integers(len(horizon) * 2 // 3, len(horizon), 2)
    top, left = rng.integers(0, (len(horizon) - height, horizon.shape[1] - width))
    crop = horizon[top : top + height, left : left + width]
    if rng.random() < 0.4:
        crop = crop[..., rng.permutation(3)]
    return np.asarray(cv2.resize(crop, (side_px, side_px), interpolation=cv2.INTER_CUBIC))


def _generate_texture_pixels(
    texture: TextureSpec, pattern_px: int, frame_wh: tuple[int, int] | None
) -> Pixels:
    """Return a procedural texture, or a photo that is cropped to `frame_wh` unless that is None."""
    rng = np.random.default_rng(texture.seed)
    if texture.file is None:
        return generate_texture(rng, pattern_px, sample_panorama_crop)
    with Image.open(texture.file.path) as photo:
        if frame_wh is None:
            return np.asarray(photo)
        # The crop keeps the frame's aspect ratio and is not flipped, so the photo is undistorted.
        size = np.multiply(frame_wh, np.divide(photo.size, frame_wh).min())
        size *= rng.uniform(_MIN_CROP_SCALE, 1)
        left, top = rng.uniform(0, photo.size - size).tolist()
        box = left, top, left + float(size[0]), top + float(size[1])
        return np.asarray(photo.resize(frame_wh, Image.Resampling.BILINEAR, box))


class TextureSlot:
    """A double-buffered Blender image, for a material that persists between frames.

    Cycles does not detect new pixels in an existing image, so each texture is a new image. It also
    identifies images by address, so the previous image is kept for one more frame: otherwise a new
    image could reuse its address and render with stale pixels.
    """

    def __init__(self, pattern_px: int) -> None:
        self._images: list[Any] = []
        self._pattern_px = pattern_px

    def load_texture(self, texture: TextureSpec, frame_wh: tuple[int, int] | None = None) -> Any:
        if len(self._images) > 1:
            bpy.data.images.remove(self._images.pop(0))
        pixels = _generate_texture_pixels(texture, self._pattern_px, frame_wh)
        content = cv2.imencode(".bmp", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
        self._images.append(create_packed_image("picture", content))
        return self._images[-1]


def _add_screen_space_texture(graph: ShaderGraph, image: Any) -> Any:
    window = graph.add_node("TexCoord").outputs["Window"]
    return graph.add_output("TexImage", {"Vector": window}, image=image, extension="MIRROR")


class EnvironmentBuilder:
    def __init__(self) -> None:
        self._world = bpy.context.scene.world = bpy.data.worlds.new("surroundings")
        self._world.cycles.sampling_method = "MANUAL"
        self._world.cycles.sample_map_resolution = _IMPORTANCE_MAP_WIDTH
        # Cycles samples lights in creation order, so all are created up front.
        self._light_objects = [
            add_object(bpy.data.lights.new("lamp", "SUN")) for _ in range(MAX_LAMPS)
        ]
        square = bpy.data.meshes.new("floor")
        square.from_pydata([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [], [range(4)])
        self._floor_material, _ = create_material()
        square.materials.append(self._floor_material)
        self._floor = add_object(square)
        self._floor.pass_index = SCENERY_ID
        self._background_slot = TextureSlot(_PATTERN_PX)
        self._floor_slot = TextureSlot(_PATTERN_PX)

    def apply_environment(self, environment: EnvironmentSpec, frame_wh: tuple[int, int]) -> None:
        self._apply_world(environment, frame_wh)
        self._apply_lights(environment.lamps)
        set_ray_visibility(self._floor, environment.floor is not None)
        if environment.floor:
            self._apply_floor(environment.floor, frame_wh)

    def _apply_world(self, environment: EnvironmentSpec, frame_wh: tuple[int, int]) -> None:
        graph = ShaderGraph(self._world.node_tree)
        light: Any = (*environment.ambient_rgb, 1)
        if environment.hdri:
            hdri = load_panorama(environment.hdri)
            texture = graph.add_node("TexEnvironment", image=hdri.image)
            texture.texture_mapping.rotation[2] = math.radians(environment.hdri_rotation_deg)
            # Dividing by the mean emulates a camera's white balance and metering.
            gain = np.array(environment.ambient_rgb) / hdri.mean_rgb
            light = graph.add_vector_math("MULTIPLY", texture.outputs[0], gain.tolist())
        shader = graph.add_output("Background", {"Color": light})
        if environment.background:
            image = self._background_slot.load_texture(environment.background, frame_wh)
            colour = _add_screen_space_texture(graph, image)
            background = graph.add_output(
                "Background", {"Color": colour, "Strength": environment.brightness}
            )
            is_camera_ray = graph.add_node("LightPath").outputs["Is Camera Ray"]
            shader = graph.mix_shaders(is_camera_ray, shader, background)
        graph.add_node("OutputWorld", {"Surface": shader})

    def _apply_lights(self, lamps: tuple[Lamp, ...]) -> None:
        for sun in self._light_objects[len(lamps) :]:
            sun.data.energy = 0
        for sun, lamp in zip(self._light_objects, lamps, strict=False):
            sun.rotation_euler = Vector(lamp.direction).to_track_quat("Z", "Y").to_euler()
            sun.data.energy = lamp.strength * math.pi
            sun.data.angle = math.radians(lamp.diameter_deg)
            sun.data.use_temperature = True
            sun.data.temperature = lamp.temperature_k

    def _apply_floor(self, floor: Floor, frame_wh: tuple[int, int]) -> None:
        self._floor.matrix_world = Matrix(floor.world_from_square.tolist())
        graph = ShaderGraph(self._floor_material.node_tree)
        if floor.texture is None:
            colour = graph.add_output("CombineColor", dict(enumerate(floor.rgb)))
        elif floor.tile_m is None:
            colour = _add_screen_space_texture(
                graph, self._floor_slot.load_texture(floor.texture, frame_wh)
            )
        else:
            image = self._floor_slot.load_texture(floor.texture)
            tile_counts = np.linalg.norm(floor.world_from_square[:3, :3], axis=0) / floor.tile_m
            tile_counts[1] *= image.size[0] / image.size[1]
            object_coordinates = graph.add_node("TexCoord").outputs["Object"]
            uvs = graph.add_vector_math("MULTIPLY", object_coordinates, tile_counts.tolist())
            extension = "REPEAT" if floor.texture.file else "MIRROR"
            colour = graph.add_output("TexImage", {"Vector": uvs}, image=image, extension=extension)
        # Diffuse bounces skip the specular lobe.
        is_diffuse_ray = graph.add_node("LightPath").outputs["Is Diffuse Ray"]
        diffuse = graph.add_output("BsdfDiffuse", {"Color": colour})
        shader = graph.mix_shaders(
            is_diffuse_ray, add_plastic_shader(graph, colour, floor.roughness), diffuse
        )
        graph.add_node("OutputMaterial", {"Surface": shader})
