"""A converted model's components and joints, and the matching of `parts` rules to its nodes."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from synth.core.assembly import Z_UP_FROM, AssemblyMetadata
from synth.core.frame_spec import MaterialOverride
from synth.core.geometry import (
    METRES_PER_UNIT,
    Floats,
    make_axis_rotation,
    make_scaling,
    make_translation,
)
from synth.core.mesh import Mesh
from synth.scene.schema import Part

# The suffixes that Fusion and Inventor, Blender, and Onshape append to the copies of a part.
_COPY_SUFFIX = re.compile(r"(:\d+|\.\d{3,}| ?<\d+>)+$")


@dataclass(frozen=True)
class Mimic:
    joint: str
    multiplier: float
    offset: float


@dataclass(frozen=True)
class Joint:
    """A URDF joint. Values are in metres for a prismatic joint, and otherwise in degrees."""

    name: str
    parent: str
    child: str
    parent_from_joint: Floats
    axis: Floats
    is_prismatic: bool
    limits: tuple[float, float] | None  # None for a fixed joint
    is_continuous: bool = False
    mimic: Mimic | None = None

    def compute_parent_from_child(self, value: float) -> Floats:
        if self.limits is None:
            return self.parent_from_joint
        if self.is_prismatic:
            return np.asarray(self.parent_from_joint @ make_translation(self.axis * value))
        return np.asarray(self.parent_from_joint @ make_axis_rotation(self.axis, np.radians(value)))


def extract_rigid_transform(matrix: Floats) -> Floats:
    """Return a 4x4 `matrix` without its scale, which may be non-uniform or negative."""
    sign = 1 if np.linalg.det(matrix[:3, :3]) >= 0 else -1
    left, _, right = np.linalg.svd(matrix[:3, :3] * [sign, 1, 1])
    left[:, 2] *= np.linalg.det(left @ right)  # a singular matrix leaves this sign undetermined
    pose = np.array(matrix, dtype=float)
    pose[:3, :3] = left @ right
    return pose


@dataclass(frozen=True)
class PartLabel:
    """Identifies one part that is labelled as a separate instance."""

    rule: str  # the key in the entry's `parts`
    part_id: tuple[object, ...]  # distinguishes the parts that match one rule


@dataclass(frozen=True)
class ModelComponent:
    """The triangles of a model that share a link, a label and a material rule."""

    mesh: Mesh
    link: str
    link_from_mesh: Floats
    material_override: MaterialOverride = field(default_factory=MaterialOverride)
    colourless: bool = False
    label: PartLabel | None = None
    material_rule: str | None = None  # the key in the entry's `parts`


@dataclass(frozen=True)
class Model:
    digest: str  # of the model file and its dependencies
    components: tuple[ModelComponent, ...] = ()  # empty until the model is converted
    joints: tuple[Joint, ...] = ()  # parents before children
    unit_m: float | None = None  # with `up`, as the file declares; already applied to the meshes
    up: str | None = None
    origin: tuple[float, float, float] = (0.0, 0.0, 0.0)  # moved for a model in map coordinates

    def compute_import_transform(self, units: str | None, up: str | None) -> Floats:
        """Return the 4x4 matrix that applies an entry's `units` and `up` instead of the file's."""
        scale = METRES_PER_UNIT[units] / (self.unit_m or 1) if units else 1.0
        rotation = Z_UP_FROM[up] @ Z_UP_FROM[self.up or "z"].T if up else np.eye(4)
        translation = make_translation(np.negative(self.origin))
        return np.asarray(rotation @ make_scaling([scale] * 3) @ translation)

    @property
    def free_joints(self) -> dict[str, Joint]:
        return {joint.name: joint for joint in self.joints if joint.limits and not joint.mimic}

    def compute_link_poses(self, values: Mapping[str, float]) -> dict[str, Floats]:
        """Return `model_from_link` for each link but the root. Omitted `values` are 0."""
        model_from_link: dict[str, Floats] = {}
        for joint in self.joints:
            value = values.get(joint.name, 0.0)
            if mimic := joint.mimic:
                value = values.get(mimic.joint, 0.0) * mimic.multiplier + mimic.offset
            model_from_parent = model_from_link.get(joint.parent, np.eye(4))
            model_from_link[joint.child] = model_from_parent @ joint.compute_parent_from_child(
                value
            )
        return model_from_link

    def compute_component_poses(self, values: Mapping[str, float]) -> list[Floats]:
        """Return each component's `model_from_mesh`, given the free joints' `values`."""
        model_from_link = self.compute_link_poses(values)
        return [
            model_from_link.get(component.link, np.eye(4)) @ component.link_from_mesh
            for component in self.components
        ]


def strip_copy_suffix(name: str) -> str:
    return _COPY_SUFFIX.sub("", name)


def _normalise_name(name: str) -> str:
    return " ".join(name.casefold().split())


@dataclass(frozen=True)
class PartAssignment:
    """The label and the material rule that apply to a node."""

    label: PartLabel | None = None
    material_rule: str | None = None


class PartMatcher:
    """Matches an entry's `parts` rules to node names. A node's match overrides its ancestors'."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self.unmatched_rules = set(parts)
        self._parts = parts
        self._rules_by_name = {_normalise_name(rule): rule for rule in parts}
        self._globs = {
            rule: re.compile(fnmatch.translate(_normalise_name(rule)))
            for rule in parts
            if any(character in rule for character in "*?[")
        }
        self._match_cached = cache(self._match_rules)

    def _match_rules(self, name: str) -> Sequence[str]:
        """Return the rules that match `name`, with exact names before patterns."""
        names = [_normalise_name(name), _normalise_name(strip_copy_suffix(name))] if name else []
        rules = [
            self._rules_by_name[variant] for variant in names if variant in self._rules_by_name
        ]
        rules += [rule for rule, glob in self._globs.items() if any(map(glob.match, names))]
        self.unmatched_rules.difference_update(rules)
        return rules

    def assign_part(
        self, name: str, part_id: tuple[object, ...], inherited: PartAssignment
    ) -> PartAssignment:
        assignment = inherited
        for rule in reversed(self._match_cached(name)):
            if self._parts[rule].class_name is not None:
                # `servo*` labels a servo, and not the `servo case` inside it as well.
                is_nested = inherited.label and inherited.label.rule == rule
                assignment = replace(
                    assignment, label=inherited.label if is_nested else PartLabel(rule, part_id)
                )
            if "material" in self._parts[rule].model_fields_set:
                assignment = replace(assignment, material_rule=rule)
        return assignment

    def assign_nodes(
        self, metadata: AssemblyMetadata, visual_index: int, inherited: PartAssignment
    ) -> list[PartAssignment]:
        """Return each node's assignment. `visual_index` distinguishes a robot's meshes."""
        assignments: list[PartAssignment] = []
        for node, (name, parent) in enumerate(zip(metadata.names, metadata.parents, strict=True)):
            parent_assignment = assignments[parent] if parent >= 0 else inherited
            assignments.append(self.assign_part(name, (visual_index, node), parent_assignment))
        return assignments
