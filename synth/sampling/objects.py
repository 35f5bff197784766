"""Samples the copies, poses, joint values and materials of a scene's entries."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.random import Generator

from synth.cad.model import Model, PartLabel, extract_rigid_transform
from synth.core.colour import hsv_to_linear, sample_natural_hsv
from synth.core.frame_spec import (
    FIRST_INSTANCE_ID,
    SCENERY_ID,
    Instance,
    MaterialOverride,
    MaterialPreset,
    Placement,
)
from synth.core.geometry import Floats, make_euler_rotation
from synth.sampling.object_group import (
    ObjectGroup,
    UnplacedObject,
    collect_box_corners,
    merge_groups,
)
from synth.sampling.packing import PosedCopy, compute_collision_bounds, resolve_overlaps
from synth.scene.schema import Entry, Material, Scene, iter_entries
from synth.utils.errors import SynthError

# The roughness range and the base material of each preset.
_PRESETS: dict[MaterialPreset, tuple[tuple[float, float], MaterialOverride]] = {
    "plastic": ((0.25, 0.55), MaterialOverride(metal=0)),
    "painted": ((0.08, 0.3), MaterialOverride(metal=0)),
    "rubber": ((0.7, 0.95), MaterialOverride(metal=0)),
    "metal": ((0.12, 0.4), MaterialOverride(metal=1)),
    "brushed_metal": ((0.3, 0.45), MaterialOverride(metal=1, shader="brushed")),
    "glass": ((0.0, 0.08), MaterialOverride(metal=0, shader="glass")),
}
_PRESET_WEIGHTS: dict[MaterialPreset, int] = {"plastic": 5, "painted": 2, "rubber": 1, "metal": 2}
_WEIGHTED_PRESETS = [name for name, weight in _PRESET_WEIGHTS.items() for _ in range(weight)]
# Without some textured random materials, a detector learns that any texture is a distractor.
_GRAIN_PROBABILITY = 0.25
_MAX_REJECTION_ATTEMPTS = 50
_CAPACITY_TRIALS = 4


def _sample_preset_hsv(preset: MaterialPreset | None, rng: Generator) -> tuple[float, float, float]:
    if preset == "glass":
        return 0, 0, 0.98
    if preset == "rubber":
        return 0, 0, rng.uniform(0.08, 0.25)
    if preset in ("metal", "brushed_metal"):
        return rng.uniform(25, 50), 0.5 * rng.random() ** 6, rng.uniform(0.55, 0.9)
    return sample_natural_hsv(rng)


def sample_material(
    material: Material, rng: Generator, *, is_randomised: bool, colourless: bool
) -> MaterialOverride:
    """Sample the overrides that a scene's `material` specifies.

    `is_randomised` is False in a plain scene. `colourless` is True if the file gives no colour.
    """
    offsets = rng.uniform(-1, 1, 4)
    if not is_randomised:
        offsets *= 0
    preset = material.preset
    rgb = None
    is_grained = False
    if material.hsv == "any":
        rgb = hsv_to_linear(rng.uniform(0, 360), rng.random() ** 0.6, rng.uniform(0.15, 0.95))
    elif material.hsv:
        hsv = rng.choice(np.reshape(material.hsv, (-1, 3)))
        hue, *saturation_value = hsv + offsets[:3] * material.jitter
        rgb = hsv_to_linear(hue, *np.clip(saturation_value, 0, 1))
    elif colourless and (is_randomised or preset):
        is_grained = not preset and rng.random() < _GRAIN_PROBABILITY
        preset = preset or _WEIGHTED_PRESETS[rng.integers(len(_WEIGHTED_PRESETS))]
        colour_rng = rng if is_randomised else np.random.default_rng(0)
        rgb = hsv_to_linear(*_sample_preset_hsv(preset, colour_rng))
    preset_roughness, base = _PRESETS[preset] if preset else (None, MaterialOverride())
    limits = material.roughness or preset_roughness
    return replace(
        base,
        rgb=rgb,
        roughness=float(np.interp(offsets[3], (-1, 1), limits)) if limits else None,
        metal=base.metal if material.metal is None else material.metal,
        opacity=material.opacity,
        shader="grained" if is_grained else base.shader,
    )


def _is_movable(entry: Entry) -> bool:
    return entry.has_position_range and not entry.slots


class ObjectSampler:
    """Samples one frame's objects. Each is built in local coordinates, then posed in its parent."""

    def __init__(
        self,
        scene: Scene,
        models: Mapping[str, Model],
        pose_rng: Generator,
        material_rng: Generator,
    ) -> None:
        self._scene = scene
        self._models = models
        self._pose_rng = pose_rng
        self._material_rng = material_rng
        self._class_ids = {name: index for index, name in enumerate(scene.class_names)}
        self._pass_ids = count(FIRST_INSTANCE_ID)
        self.unplaced_counts = Counter[str]()  # copies that do not fit, by entry key

    def sample_objects(self) -> tuple[ObjectGroup, list[UnplacedObject]]:
        """Return the objects that have a `position`, and the copies that are to be scattered."""
        fixed_entries = []
        scattered_copies = []
        for index, entry in enumerate(self._scene.objects):
            if not entry.is_scattered:
                fixed_entries.append((f"objects[{index}]", entry))
                continue
            for _ in self._sample_slots(entry):
                copy = self._build_copy(f"objects[{index}]", entry, SCENERY_ID)
                if copy.placements:
                    scattered_copies.append(UnplacedObject(copy, entry, index))
        return self._place_siblings(fixed_entries, SCENERY_ID), scattered_copies

    def _sample_vector(self, ranges: Sequence[tuple[float, float]] | None) -> Floats:
        return np.zeros(3) if ranges is None else self._pose_rng.uniform(*np.transpose(ranges))

    def _sample_slots(self, entry: Entry) -> list[Floats]:
        """Return the position offset of each copy that is present in this frame."""
        copy_count = self._pose_rng.integers(*entry.count_range, endpoint=True)
        slots = np.zeros((copy_count, 3))
        if entry.slots:
            slots = self._pose_rng.permutation(np.array(entry.slots))[:copy_count]
        return list(slots[self._pose_rng.random(copy_count) < entry.chance])

    def _place_siblings(self, siblings: Sequence[tuple[str, Entry]], pass_id: int) -> ObjectGroup:
        """Pose each copy by rejection sampling, and by packing if that leaves an overlap."""
        copies = []
        occupied = np.empty((0, 2, 3))
        has_overlap = False
        for key, entry in sorted(siblings, key=lambda sibling: sibling[1].has_position_range):
            first_index = len(occupied)
            attempt_count = _MAX_REJECTION_ATTEMPTS if entry.has_position_range else 1
            for index, slot in enumerate(self._sample_slots(entry)):
                body = self._build_copy(key, entry, pass_id)
                if not body.placements:
                    continue
                is_required = index < entry.count_range[0]
                for _ in range(attempt_count):
                    rotation = make_euler_rotation(np.radians(self._sample_vector(entry.rotation)))
                    position = slot + self._sample_vector(entry.position)
                    copy = PosedCopy(key, entry, body, is_required, rotation, position)
                    low, high = compute_collision_bounds(collect_box_corners(copy.group.placements))
                    overlaps = ((low < occupied[:, 1]) & (high > occupied[:, 0])).all(axis=1)
                    if not (copy.is_collider and overlaps.any()):
                        break
                else:
                    has_overlap = True
                copies.append(copy)
                if not entry.slots and overlaps[first_index:].any():
                    attempt_count = 1  # the ranges are crowded, so the rest is packed
                elif copy.is_collider:
                    occupied = np.concatenate([occupied, [[low, high]]])
        if has_overlap and any(_is_movable(entry) for _, entry in siblings):
            copies = self._separate_copies(copies)
        return merge_groups([copy.group for copy in copies])

    def _separate_copies(self, copies: list[PosedCopy]) -> list[PosedCopy]:
        """Return the copies that fit without overlap, and count the others."""
        colliders = [copy for copy in copies if copy.is_collider]
        resolved = iter(resolve_overlaps(colliders, self._pose_rng))
        placed = []
        for copy in copies:
            if resolved_copy := next(resolved) if copy.is_collider else copy:
                placed.append(resolved_copy)
            else:
                self.unplaced_counts[copy.key] += 1
        return placed

    def _build_copy(self, key: str, entry: Entry, pass_id: int) -> ObjectGroup:
        if entry.class_name is not None:
            pass_id = next(self._pass_ids)
        body, joints = self._pose_model(key, entry, pass_id)
        children = [(f"{key}.children[{i}]", child) for i, child in enumerate(entry.children)]
        if entry.one_of:
            option_index = self._pose_rng.integers(len(entry.one_of))
            children.append((f"{key}.one_of[{option_index}]", entry.one_of[option_index]))
        copy = merge_groups([body, self._place_siblings(children, pass_id)])
        if entry.class_name is None or all(p.pass_id != pass_id for p in copy.placements):
            return copy
        class_id = self._class_ids[entry.class_name]
        instance = Instance(pass_id, class_id, key, np.eye(4), joints, entry.keypoints)
        return ObjectGroup(copy.placements, (instance, *copy.instances))

    def _pose_model(
        self, key: str, entry: Entry, pass_id: int
    ) -> tuple[ObjectGroup, dict[str, float]]:
        if not entry.model:
            return ObjectGroup(), {}
        model = self._models[entry.model_key]
        joints = {
            name: float(self._pose_rng.uniform(*entry.joints.get(name, joint.limits or (0, 0))))
            for name, joint in model.free_joints.items()
        }
        import_transform = model.compute_import_transform(entry.units, entry.up)
        placements = []
        parts: dict[PartLabel, Instance] = {}
        matrices = model.compute_component_poses(joints)
        materials = self._sample_materials(entry, model)
        for component, matrix, material in zip(model.components, matrices, materials, strict=True):
            pose = import_transform @ matrix
            label = component.label
            if label and label not in parts:
                class_id = self._class_ids[str(entry.parts[label.rule].class_name)]
                part_key = f"{key}.parts.{label.rule}"
                rigid_pose = extract_rigid_transform(pose)
                parts[label] = Instance(
                    next(self._pass_ids), class_id, part_key, rigid_pose, {}, {}
                )
            owner_id = parts[label].pass_id if label else pass_id
            placements.append(Placement(component.mesh, pose, material, owner_id))
        return ObjectGroup(tuple(placements), tuple(parts.values())), joints

    def _sample_materials(self, entry: Entry, model: Model) -> Iterator[MaterialOverride]:
        """Yield each component's material. Components of one apparent material share a sample."""
        is_randomised = self._scene.environment is not None
        is_model_colourless = all(component.colourless for component in model.components)
        overrides: dict[tuple[object, ...], dict[str, Any]] = {}
        for component in model.components:
            material = entry.resolve_material(component.material_rule)
            colourless = is_model_colourless if material.hsv else component.colourless
            is_per_part = component.material_rule or (colourless and not material.hsv)
            key = (
                component.material_rule,
                colourless,
                component.label if is_per_part else None,
            )
            if key not in overrides:
                sample = sample_material(
                    material, self._material_rng, is_randomised=is_randomised, colourless=colourless
                )
                overrides[key] = {
                    name: value for name, value in vars(sample).items() if value is not None
                }
            yield replace(component.material_override, **overrides[key])


def _iter_sibling_sets(scene: Scene) -> Iterator[list[tuple[str, Entry]]]:
    """Yield each set of entries that can share a parent's frame, with their keys."""
    top_level = [(f"objects[{index}]", entry) for index, entry in enumerate(scene.objects)]
    yield [(key, entry) for key, entry in top_level if not entry.is_scattered]
    for key, entry in iter_entries(scene.objects):
        children = [
            (f"{key}.children[{index}]", child) for index, child in enumerate(entry.children)
        ]
        yield children
        for index, option in enumerate(entry.one_of):
            yield [*children, (f"{key}.one_of[{index}]", option)]


def validate_capacity(scene: Scene, models: Mapping[str, Model]) -> None:
    """Raise `SynthError` if the minimum of a `count` does not fit in its `position` ranges."""
    for siblings in _iter_sibling_sets(scene):
        required = {
            key: entry.model_copy(update={"count": (entry.count_range[0],) * 2})
            for key, entry in siblings
            if entry.chance == 1
        }
        copy_count = sum(entry.count_range[0] for entry in required.values())
        if copy_count < 2 or not any(map(_is_movable, required.values())):
            continue
        trial_counts = []
        for seed in range(_CAPACITY_TRIALS):  # sizes vary with `one_of` and with joints
            rng = np.random.default_rng(seed)
            sampler = ObjectSampler(scene, models, rng, rng)
            sampler._place_siblings(list(required.items()), SCENERY_ID)
            trial_counts.append(Counter({key: sampler.unplaced_counts[key] for key in required}))
            if not trial_counts[-1].total():
                break
        else:
            [(key, unplaced_count)] = min(trial_counts, key=Counter.total).most_common(1)
            minimum = required[key].count_range[0]
            raise SynthError(
                f"{key}: 'count' is at least {minimum}, but its 'position' ranges have room for "
                f"{minimum - unplaced_count} without overlapping bounding boxes. Lower 'count', "
                "widen 'position', or check the model's 'units'."
            )
