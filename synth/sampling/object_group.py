"""Rigid groups of mesh placements and their labelled instances."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from synth.core.frame_spec import SCENERY_ID, Instance, Placement
from synth.core.geometry import Floats
from synth.scene.schema import Entry


@dataclass(frozen=True)
class ObjectGroup:
    placements: tuple[Placement, ...] = ()
    instances: tuple[Instance, ...] = ()

    @property
    def labelled_placements(self) -> list[Placement]:
        return [placement for placement in self.placements if placement.pass_id != SCENERY_ID]

    def group_by_pass_id(self) -> dict[int, list[Placement]]:
        placements_by_id = defaultdict(list)
        for placement in self.placements:
            placements_by_id[placement.pass_id].append(placement)
        return placements_by_id

    def apply_transform(self, matrix: Floats) -> ObjectGroup:
        return ObjectGroup(
            tuple(replace(p, world_from_mesh=matrix @ p.world_from_mesh) for p in self.placements),
            tuple(replace(i, world_from_model=matrix @ i.world_from_model) for i in self.instances),
        )


@dataclass(frozen=True)
class UnplacedObject:
    """A copy of a scattered entry, in its model's coordinate frame."""

    group: ObjectGroup
    entry: Entry
    entry_index: int  # in the scene's `objects`


def merge_groups(groups: Sequence[ObjectGroup]) -> ObjectGroup:
    return ObjectGroup(
        tuple(placement for group in groups for placement in group.placements),
        tuple(instance for group in groups for instance in group.instances),
    )


def collect_vertices(placements: Iterable[Placement]) -> Floats:
    return np.concatenate([placement.compute_world_vertices() for placement in placements])


def collect_box_corners(placements: Iterable[Placement]) -> Floats:
    return np.concatenate([placement.compute_world_box_corners() for placement in placements])


def compute_ground_height(placements: Iterable[Placement]) -> float:
    """Return the minimum Z coordinate of `placements`, or 0 if that is lower."""
    min_z = 0.0
    for placement in placements:
        z_row = placement.world_from_mesh[2]
        min_z = min(min_z, float((placement.mesh.vertices @ z_row[:3]).min() + z_row[3]))
    return min_z
