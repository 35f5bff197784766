"""Samples a frame's camera pose and the parameters of its camera effects."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.random import Generator

from synth.cad.model import Model
from synth.core.camera import Camera, CameraEffects, OrbitView
from synth.core.colour import hsv_to_linear, linear_to_lab, to_rgb_tuple
from synth.core.frame_spec import SCENERY_ID, Placement
from synth.core.geometry import (
    Floats,
    Ints,
    Pinhole,
    Vector,
    compute_bounding_sphere,
    make_direction,
    make_euler_rotation,
    make_translation,
)
from synth.core.raycast import compute_hit_distances
from synth.core.splits import assign_split, count_validation_frames
from synth.sampling.distractors import sample_surface_colours
from synth.sampling.object_group import ObjectGroup, collect_box_corners, collect_vertices
from synth.sampling.shape_analysis import compute_mesh_body
from synth.scene.camera_schema import Orbit
from synth.scene.schema import Entry, Scene

# Multiples of these irrational steps, modulo 1, are uncorrelated low-discrepancy sequences.
_GOLDEN_STEP = (5**0.5 - 1) / 2
_SILVER_STEP = 2**0.5 - 1
_ROOT_3_STEP = 3**0.5 - 1
_ROOT_7_STEP = 7**0.5 - 2
# An object's fill is the fraction of the frame's shorter side that it spans.
FIXED_FILL_RANGE = (0.4, 0.95)
SCATTERED_FILL_RANGE = (0.08, 0.9)
_MAX_COMBINED_FILL = 1.1
_VIEW_PROBES = np.array([(x, y) for x in range(1, 10, 2) for y in range(1, 10, 2)]) / 10
_OBSTRUCTION_DEPTH_RATIO = 0.45  # of the orbit's radius
_MAX_OBSTRUCTED_FRACTION = 0.5
_EMPTY_SCENE_RADIUS_M = 0.1
_MIN_NEAR_M = 1e-6  # Blender's limit
_NEAR_PLANE_RATIO = 1e-4
_FAR_PLANE_RATIO = 1000  # ray tracing, unlike a depth buffer, loses no precision to a far plane
_WARM_AXIS = np.array([1, 0, -1])
_GREEN_AXIS = np.array([-0.5, 1, -0.5])
_TINT_RANGE_RATIO = 0.12  # illuminants vary mostly along the warm axis
_MIN_DISTINCT_DELTA_E = 5  # colour does not distinguish classes that are closer than this
_MAX_GAP_FRACTION = 0.25  # of the colour difference between two classes
_CLUSTER_DELTA_E = 2.5
_MIN_AREA_FRACTION = 0.03  # of a class's surface; a colour that covers less is ignored


@dataclass(frozen=True)
class OrbitSample:
    """A ring and a step on it. The other fields are fractions of the orbit's ranges."""

    ring: int
    step: int
    elevation: float
    distance: float
    roll: float


def _find_coprime_stride(length: int) -> int:
    """Return the stride nearest to the golden section of `length` that visits every index."""
    strides = (stride for stride in range(1, length + 1) if math.gcd(stride, length) == 1)
    return min(strides, key=lambda stride: abs(stride - _GOLDEN_STEP * length))


@lru_cache(maxsize=8)
def _compute_ring_schedule(
    ring_count: int, step_count: int, validation_fraction: float, split: str
) -> tuple[list[int], int, int]:
    """Return the split's rings in ascending order, the ring stride and the step stride."""
    count = max(1, round(ring_count * validation_fraction)) if validation_fraction else 0
    validation_rings = {(2 * index + 1) * ring_count // (2 * count) for index in range(count)}
    rings = [ring for ring in range(ring_count) if (ring in validation_rings) == (split == "val")]
    return rings, _find_coprime_stride(len(rings)), _find_coprime_stride(step_count)


def sample_orbit(orbit: Orbit, validation_fraction: float, seed: int, index: int) -> OrbitSample:
    """Return the viewpoint of frame `index`. Training and validation frames share no ring."""
    split = assign_split(index, validation_fraction)
    validation_count = count_validation_frames(index, validation_fraction)
    index_in_split = validation_count if split == "val" else index - validation_count
    rings, ring_stride, step_stride = _compute_ring_schedule(
        orbit.rings, orbit.steps, validation_fraction, split
    )
    phases = np.random.default_rng(seed).random(5)

    # A sweep visits each ring of the split once, and a cycle of `steps` sweeps visits every step.
    sweep, offset = divmod(index_in_split, len(rings))
    cycle, sweep = divmod(sweep, orbit.steps)
    ring = rings[(offset * ring_stride + int(phases[0] * len(rings))) % len(rings)]
    first_step = int((offset * _SILVER_STEP + phases[1]) % 1 * orbit.steps)
    sequence_index = offset + cycle * len(rings) + (0.5 if split == "val" else 0)
    # The middle half of a ring's elevation band keeps later cycles away from the other split.
    band_fraction = 0.25 + 0.5 * ((phases[2] + cycle * _GOLDEN_STEP) % 1)
    return OrbitSample(
        ring=ring + cycle * orbit.rings,
        step=(first_step + sweep * step_stride) % orbit.steps,
        elevation=float(ring + band_fraction) / orbit.rings,
        distance=float(phases[3] + sequence_index * _ROOT_3_STEP) % 1,
        roll=float(phases[4] + sequence_index * _ROOT_7_STEP) % 1,
    )


@dataclass(frozen=True)
class FramingSphere:
    """The sphere whose size in the image determines the camera's distance."""

    centre: Floats
    radius_m: float
    scattered_count: float = 0  # the objects yet to be placed, in multiples of this cross-section


def compute_framing_sphere(group: ObjectGroup) -> FramingSphere:
    """Return the bounding sphere of the labelled objects, or else of the scenery."""
    if not group.placements:
        return FramingSphere(np.zeros(3), _EMPTY_SCENE_RADIUS_M)
    labelled = group.labelled_placements
    points = collect_vertices(labelled) if labelled else collect_box_corners(group.placements)
    return FramingSphere(*compute_bounding_sphere(points))


def _compute_half_fov_tangents(pinhole: Pinhole) -> Floats:
    return np.array([pinhole.width / 2 / pinhole.fx, pinhole.height / 2 / pinhole.fy])


def _interpolate(limits: tuple[float, float], fraction: float) -> float:
    return limits[0] + (limits[1] - limits[0]) * fraction


def _is_view_obstructed(
    pose: Floats, view: OrbitView, pinhole: Pinhole, scenery: Sequence[Placement]
) -> bool:
    """Return whether `scenery` close to the camera blocks most of its view."""
    directions = pinhole.unproject(_VIEW_PROBES * (pinhole.width, pinhole.height)) @ pose[:3, :3].T
    depths = compute_hit_distances(scenery, np.tile(pose[:3, 3], (len(directions), 1)), directions)
    is_obstructed = depths < _OBSTRUCTION_DEPTH_RATIO * view.radius_m
    return bool(is_obstructed.mean() > _MAX_OBSTRUCTED_FRACTION)


def _compute_fill(orbit: Orbit, fraction: float, scattered_count: float) -> float:
    if orbit.fill or not scattered_count:
        return _interpolate(orbit.fill or FIXED_FILL_RANGE, fraction)
    low, high = SCATTERED_FILL_RANGE
    return min(float(low * (high / low) ** fraction), _MAX_COMBINED_FILL / scattered_count**0.5)


def estimate_scattered_fill(scene: Scene, radius_m: float, index: int) -> float:
    """Estimate the fill of a scattered object of `radius_m` in frame `index`."""
    settings = scene.camera
    fraction = sample_orbit(settings.orbit, scene.validation, scene.seed, index).distance
    if settings.position:
        distance = max(math.dist(settings.position, settings.look_at or (0, 0, 0)), radius_m)
    elif settings.orbit.radius:
        distance = _interpolate(settings.orbit.radius, fraction)
    else:
        return _compute_fill(settings.orbit, fraction, 1)
    return float(radius_m / distance / _compute_half_fov_tangents(settings.pinhole).min())


def _compute_orbit_pose(
    scene: Scene, sample: OrbitSample, target: Floats, sphere: FramingSphere, jitter: Floats
) -> tuple[Floats, OrbitView]:
    """Return `world_from_cam` and its view. `jitter` holds the pan and the tilt, from -1 to 1."""
    orbit = scene.camera.orbit
    tangents = _compute_half_fov_tangents(scene.camera.pinhole)
    framed_radius = sphere.radius_m
    if not sphere.scattered_count:
        framed_radius += float(np.linalg.norm(target - sphere.centre))
    if orbit.radius:
        distance = _interpolate(orbit.radius, sample.distance)
    else:
        fill = _compute_fill(orbit, sample.distance, sphere.scattered_count)
        distance = float(framed_radius / np.sin(np.arctan(fill * tangents.min())))
    view = OrbitView(
        ring=sample.ring,
        step=sample.step,
        azimuth_deg=_interpolate(orbit.azimuth, sample.step / orbit.steps),
        elevation_deg=_interpolate(orbit.elevation, sample.elevation),
        roll_deg=_interpolate(orbit.roll, sample.roll),
        radius_m=float(distance),
    )
    position = target + distance * make_direction(view.azimuth_deg, view.elevation_deg)
    azimuth, elevation, roll = np.radians([view.azimuth_deg, view.elevation_deg, view.roll_deg])
    upright = make_euler_rotation([-np.pi / 2 - elevation, 0, azimuth + np.pi / 2])
    pose = make_translation(position) @ (upright @ make_euler_rotation([0, 0, roll]))
    if scene.environment is not None and not sphere.scattered_count:
        margins_rad = np.arctan(tangents) - np.arcsin(min(framed_radius / distance, 1))
        pan, tilt = jitter * orbit.off_centre * margins_rad.clip(min=0)
        pose = pose @ make_euler_rotation([tilt, pan, 0])
    return pose, view


def sample_camera(
    scene: Scene, placements: Sequence[Placement], sphere: FramingSphere, index: int, rng: Generator
) -> Camera:
    """Return the camera of frame `index`, without effects."""
    settings = scene.camera
    target = np.array(settings.look_at) if settings.look_at else sphere.centre
    view = None
    if settings.position:
        pose = settings.compute_fixed_pose(target)
    else:
        sample = sample_orbit(settings.orbit, scene.validation, scene.seed, index)
        jitter = rng.uniform(-1, 1, 2)
        scenery = [placement for placement in placements if placement.pass_id == SCENERY_ID]
        # An obstructed camera moves along its line of sight to the nearest clear distance in range.
        fractions = np.linspace(0, 1, 9).tolist()
        fractions.sort(key=lambda fraction: abs(fraction - sample.distance))
        for fraction in (sample.distance, *fractions, sample.distance):
            candidate = replace(sample, distance=fraction)
            pose, view = _compute_orbit_pose(scene, candidate, target, sphere, jitter)
            if not _is_view_obstructed(pose, view, settings.pinhole, scenery):
                break
    distance = max(float(np.linalg.norm(pose[:3, 3] - sphere.centre)), sphere.radius_m)
    near_m = max(distance * _NEAR_PLANE_RATIO, _MIN_NEAR_M)
    return Camera(settings.pinhole, pose, near_m, distance * _FAR_PLANE_RATIO, view)


def extend_far_plane(camera: Camera, placements: Sequence[Placement]) -> Camera:
    """Return `camera` with its far plane beyond all `placements`."""
    if not placements:
        return camera
    offsets = collect_box_corners(placements) - camera.world_from_cam[:3, 3]
    far_m = float(np.linalg.norm(offsets, axis=1).max()) * _FAR_PLANE_RATIO
    return replace(camera, far_m=max(camera.far_m, far_m))


@dataclass(frozen=True)
class _ClassColours:
    """The colours of all classes, and the index pairs of those that distinguish two classes."""

    linear_rgb: Floats  # (n, 3)
    first_indices: Ints
    second_indices: Ints


_class_colours_cache: dict[tuple[str, ...], _ClassColours] = {}


def _iter_class_colours(
    entries: Sequence[Entry], models: Mapping[str, Model], parent_class: str | None = None
) -> Iterator[tuple[str, Vector, float | None]]:
    """Yield class names, linear colours and surface areas. The area of a scene's `hsv` is None."""
    for entry in entries:
        entry_class = entry.class_name or parent_class
        model = models[entry.model_key] if entry.model else Model(digest="")
        for component in model.components:
            label = component.label
            class_name = entry.parts[label.rule].class_name if label else entry_class
            hsv = entry.resolve_material(component.material_rule).hsv
            if class_name is None or (component.colourless and not hsv) or hsv == "any":
                continue
            if hsv:
                for row in np.reshape(hsv, (-1, 3)):
                    yield class_name, hsv_to_linear(*row), None
                continue
            pose = model.compute_import_transform(entry.units, None) @ component.link_from_mesh
            area = compute_mesh_body(component.mesh).area * abs(np.linalg.det(pose)) ** (2 / 3)
            override_rgb = component.material_override.rgb
            samples = [override_rgb] if override_rgb else sample_surface_colours(component.mesh)
            for rgb in samples:
                yield class_name, rgb, area / len(samples)
        yield from _iter_class_colours([*entry.children, *entry.one_of], models, entry_class)


def _select_main_colours(linear_rgb: Floats, areas: Floats) -> Floats:
    """Return one colour for each cluster of similar colours that covers enough of a class."""
    lab = linear_to_lab(linear_rgb)
    is_unclustered = np.ones(len(lab), bool)
    indices = []
    for index in np.argsort(-areas, kind="stable"):
        if is_unclustered[index]:
            delta_e = np.linalg.norm(lab - lab[index], axis=1)
            is_member = is_unclustered & (delta_e < _CLUSTER_DELTA_E)
            is_unclustered &= ~is_member
            if areas[is_member].sum() >= _MIN_AREA_FRACTION * areas.sum():
                indices.append(index)
    return linear_rgb[indices]


def _collect_class_colours(scene: Scene, models: Mapping[str, Model]) -> _ClassColours:
    explicit_by_class = defaultdict(set)
    sampled_by_class = defaultdict(list)
    for class_name, rgb, area in _iter_class_colours(scene.objects, models):
        if area is None:
            explicit_by_class[class_name].add(to_rgb_tuple(rgb))
        else:
            sampled_by_class[class_name].append([*rgb, area])
    colours = [(name, rgb) for name, palette in explicit_by_class.items() for rgb in palette]
    for name, rows in sampled_by_class.items():
        samples = np.array(rows)
        main_colours = _select_main_colours(samples[:, :3], samples[:, 3])
        colours += [(name, to_rgb_tuple(rgb)) for rgb in main_colours]
    names = np.array([name for name, _ in colours])
    linear_rgb = np.reshape([rgb for _, rgb in colours], (-1, 3))
    lab = linear_to_lab(linear_rgb)
    is_distinct = np.linalg.norm(lab - lab[:, None], axis=2) > _MIN_DISTINCT_DELTA_E
    return _ClassColours(linear_rgb, *np.nonzero(is_distinct & (names != names[:, None])))


def _clamp_white_balance(gains_ev: Floats, scene: Scene, models: Mapping[str, Model]) -> Floats:
    """Scale the RGB `gains_ev` down so that no class's colour moves far towards another's."""
    if not gains_ev.any() or len(scene.class_names) < 2:
        return gains_ev
    key = scene.model_dump_json(include={"objects"}), *(model.digest for model in models.values())
    if key not in _class_colours_cache:
        _class_colours_cache[key] = _collect_class_colours(scene, models)
    colours = _class_colours_cache[key]
    lab = linear_to_lab(colours.linear_rgb)
    gaps = lab[colours.second_indices] - lab[colours.first_indices]
    shifts = (linear_to_lab(colours.linear_rgb * 2**gains_ev) - lab)[colours.first_indices]
    gap_fractions = (shifts * gaps).sum(axis=1) / (gaps**2).sum(axis=1)
    return np.asarray(gains_ev * _MAX_GAP_FRACTION / gap_fractions.max(initial=_MAX_GAP_FRACTION))


def sample_camera_effects(
    scene: Scene, models: Mapping[str, Model], camera: Camera, rng: Generator
) -> Camera:
    """Return `camera` with its distortion and random effects.

    Disabled effects are sampled too, so that changing one setting changes no other effect.
    """
    settings = scene.camera.effects
    px_per_unit = max(scene.camera.resolution) / 1000  # the unit is 0.1% of the longer side
    blur_length = rng.uniform(*settings.motion_blur)
    if rng.random() >= settings.motion_chance:
        blur_length = 0.0
    blur_px = blur_length * px_per_unit * np.exp(1j * rng.uniform(0, np.pi))
    tint = rng.uniform(-1, 1) * _TINT_RANGE_RATIO * np.ptp(settings.white_balance)
    gains_ev = rng.uniform(*settings.white_balance) * _WARM_AXIS + tint * _GREEN_AXIS
    effects = CameraEffects(
        white_balance_ev=to_rgb_tuple(_clamp_white_balance(gains_ev, scene, models)),
        defocus_px=rng.uniform(*settings.defocus) * px_per_unit,
        motion_blur_xy=(float(blur_px.real), float(blur_px.imag)),
        sharpening=rng.uniform(*settings.sharpening),
        noise_sigma=rng.uniform(*settings.noise),
        noise_seed=int(rng.integers(2**31)),
    )
    return replace(camera, distortion=settings.distortion, effects=effects)
