"""Samples a frame's lights, floor and background."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.random import Generator

from synth.core.camera import Camera
from synth.core.colour import hsv_to_linear, sample_natural_hsv, to_rgb_tuple
from synth.core.frame_spec import EnvironmentSpec, Floor, Lamp, TextureSpec
from synth.core.geometry import (
    compute_bounds,
    compute_box_corners,
    make_direction,
    make_scaling,
    make_translation,
    transform_points,
)
from synth.sampling.object_group import ObjectGroup, collect_box_corners
from synth.sampling.placement import sample_yaw
from synth.scene.schema import Environment
from synth.utils.cache import CachedFile

_FLOOR_GAP_RATIO = 1e-4  # of the camera's distance; a sheet in the floor's plane would z-fight
_UNBOUNDED_FLOOR_SCALE = 8
_PHOTO_PROBABILITY = 0.5
_PATTERN_PROBABILITY = 0.75
_FULL_FRAME_PROBABILITY = 0.15
_TABLE_PROBABILITY = 0.5


class EnvironmentImages(Protocol):
    """The image files that the scene's `environment` names."""

    photos: list[CachedFile]
    textures: list[CachedFile]
    hdris: list[CachedFile]


def _choose_item[T](choices: Sequence[T], rng: Generator) -> T:
    return choices[int(rng.integers(len(choices)))]


def _sample_texture(files: Sequence[CachedFile], rng: Generator) -> TextureSpec:
    """Return one of `files`, or a procedural texture if there is none."""
    return TextureSpec(int(rng.integers(2**31)), _choose_item(files, rng) if files else None)


def _sample_floor(
    group: ObjectGroup,
    ground_z: float,
    camera: Camera,
    texture: TextureSpec | None,
    rng: Generator,
    *,
    fills_frame: bool,
) -> Floor | None:
    """Return a table top or an unbounded floor, or None if the camera is below `ground_z`."""
    eye = camera.world_from_cam[:3, 3]
    if eye[2] <= ground_z:
        return None
    yaw = sample_yaw(rng)
    corners = collect_box_corners(group.placements) if group.placements else eye[None]
    bounds = compute_bounds(transform_points(yaw.T, corners))[:, :2]
    distance = camera.view.radius_m if camera.view else (eye[2] - ground_z) * 1.5
    half_widths = np.ptp(bounds, axis=0) / 2 + distance * rng.uniform(0.02, 0.3, 2)
    if fills_frame or rng.random() > _TABLE_PROBABILITY:
        half_widths = (half_widths + distance) * _UNBOUNDED_FLOOR_SCALE
    centre = [*bounds.mean(axis=0), ground_z - distance * _FLOOR_GAP_RATIO]
    view_width_m = distance * camera.pinhole.width / camera.pinhole.fx
    return Floor(
        world_from_square=yaw @ make_translation(centre) @ make_scaling([*half_widths, distance]),
        rgb=hsv_to_linear(*sample_natural_hsv(rng)),
        roughness=1 if fills_frame else rng.uniform(0.25, 0.9),
        texture=texture,
        tile_m=None if fills_frame else view_width_m * float(np.exp(rng.uniform(-0.7, 0.6))),
    )


def _covers_frame(floor: Floor, camera: Camera) -> bool:
    """Return whether the rays through all corners of the frame hit `floor`."""
    canvas = camera.lens.canvas
    square_from_cam = np.linalg.inv(floor.world_from_square) @ camera.world_from_cam
    corners_xy = compute_box_corners(np.array([(0, 0), (canvas.width, canvas.height)]))
    eye = square_from_cam[:3, 3]
    rays = canvas.unproject(corners_xy) @ square_from_cam[:3, :3].T
    return bool((rays[:, 2] < 0).all() and abs(eye - rays * eye[2] / rays[:, 2:]).max() < 1)


def _sample_lamps(environment: Environment, rng: Generator) -> tuple[Lamp, ...]:
    weights = rng.uniform(0.3, 1, rng.integers(*environment.lamps, endpoint=True))
    total_strength = rng.uniform(*environment.lamp_strength)
    return tuple(
        Lamp(
            direction=make_direction(rng.uniform(0, 360), rng.uniform(20, 85)),
            strength=float(total_strength * weight / weights.sum()),
            temperature_k=rng.uniform(*environment.lamp_temperature),
            diameter_deg=rng.uniform(*environment.lamp_softness),
        )
        for weight in weights
    )


def sample_environment(
    environment: Environment | None,
    images: EnvironmentImages,
    group: ObjectGroup,
    ground_z: float,
    camera: Camera,
    rng: Generator,
) -> EnvironmentSpec:
    """Sample the surroundings of `group`. `environment` is None in a plain scene."""
    if environment is None:
        return EnvironmentSpec()
    light_rng, texture_rng = rng.spawn(2)
    background = floor_texture = floor = None
    if images.photos and texture_rng.random() < _PHOTO_PROBABILITY:
        background = _sample_texture(images.photos, texture_rng)
        fills_frame = True
    else:
        allows_pattern = environment.patterns and not images.hdris
        if allows_pattern and texture_rng.random() < _PATTERN_PROBABILITY:
            background = _sample_texture([], texture_rng)
        if environment.patterns or images.textures:
            floor_texture = _sample_texture(images.textures, texture_rng)
        may_fill_frame = background is not None and not images.textures
        fills_frame = may_fill_frame and texture_rng.random() < _FULL_FRAME_PROBABILITY
    if environment.floor:
        # A background that fills the frame is projected on the floor, so that it receives shadows.
        texture = background if fills_frame else floor_texture
        floor = _sample_floor(
            group, ground_z, camera, texture, texture_rng, fills_frame=fills_frame
        )
    shaders = {placement.material_override.shader for placement in group.placements}
    hdris: Sequence[str | CachedFile] = images.hdris or environment.hdris
    return EnvironmentSpec(
        hdri=_choose_item(hdris, light_rng),
        hdri_rotation_deg=light_rng.uniform(0, 360),
        ambient_rgb=to_rgb_tuple([light_rng.uniform(*environment.ambient)] * 3),
        exposure_ev=light_rng.uniform(*environment.exposure),
        lamps=_sample_lamps(environment, light_rng),
        floor=floor,
        background=None if floor and _covers_frame(floor, camera) else background,
        distractor_texture=_sample_texture([], texture_rng) if "printed" in shaders else None,
    )
