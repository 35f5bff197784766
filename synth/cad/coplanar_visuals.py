"""Separates the coplanar faces of a robot's visuals, which are converted one file at a time."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from posixpath import dirname

import numpy as np

from synth.core.assembly import Assembly, ShapeInstances, compute_start_indices
from synth.core.coplanar import compute_gap, drop_unused_shapes, separate_coplanar_faces
from synth.core.geometry import Floats, compute_box_corners, transform_points
from synth.utils.cache import CachedFile
from synth.utils.filesystem import write_atomically


def _measure_size(assemblies: Sequence[Assembly], poses: Sequence[Floats]) -> float:
    corners = []
    for assembly, pose in zip(assemblies, poses, strict=True):
        metadata = assembly.metadata
        bounds = np.subtract(metadata.centre, metadata.origin) + np.outer(
            [-0.5, 0.5], metadata.extents
        )
        corners.append(transform_points(pose, compute_box_corners(bounds)))
    return float(np.ptp(np.concatenate(corners), axis=0).max())


def _write_variants(assemblies: Sequence[Assembly], poses: Sequence[Floats], key: str) -> list[str]:
    """Write a variant of each assembly that has faces to move, and return every name."""
    shape_lists = [assembly.read_source_shapes() for assembly in assemblies]
    shape_starts = np.cumsum([0, *map(len, shape_lists)])
    instance_sets = [assembly.instances for assembly in assemblies]
    instances = ShapeInstances(
        np.concatenate(
            [item.shapes + start for item, start in zip(instance_sets, shape_starts, strict=False)]
        ),
        np.concatenate([item.nodes for item in instance_sets]),
        np.concatenate(
            [pose @ item.matrices for item, pose in zip(instance_sets, poses, strict=True)]
        ),
    )
    # Each file's offsets are recomputed, so that they cannot cancel the new ones.
    shapes = [
        {name: values for name, values in shape.items() if name != "offsets"}
        for group in shape_lists
        for shape in group
    ]
    gap = compute_gap(_measure_size(assemblies, poses), has_unit=True)
    shapes, instances, _ = separate_coplanar_faces(shapes, instances, gap)
    instance_starts = compute_start_indices([vars(item) for item in instance_sets], "shapes")
    names = []
    for index, assembly in enumerate(assemblies):
        shape_indices = instances.shapes[instance_starts[index] : instance_starts[index + 1]]
        if shape_indices.max() < shape_starts[-1]:
            names.append(assembly.name)
            continue
        digest = hashlib.sha256(f"{key} {index}".encode()).hexdigest()
        variant = Assembly(f"{dirname(assembly.name)}/{digest}.whole.npz")
        Assembly.write(
            variant.path,
            *drop_unused_shapes(shapes, replace(assembly.instances, shapes=shape_indices)),
            assembly.metadata,
            assembly.materials,
            assembly.read_textures(assembly.materials),
        )
        names.append(variant.name)
    return names


def separate_visuals(assemblies: Sequence[Assembly], poses: Sequence[Floats]) -> list[Assembly]:
    """Return `assemblies`, with a variant in place of each one that overlaps another.

    `poses` are their `robot_from_assembly` matrices, in metres.
    """
    if len(assemblies) < 2:
        return list(assemblies)
    names = " ".join(assembly.name for assembly in assemblies)
    key = hashlib.sha256(names.encode() + (np.round(poses, 9) + 0.0).tobytes()).hexdigest()
    index_path = CachedFile(f"{dirname(assemblies[0].name)}/{key}.json").path
    if index_path.exists():
        variants = [Assembly(name) for name in json.loads(index_path.read_bytes())]
        if all(variant.path.exists() for variant in variants):
            return variants
    variant_names = _write_variants(assemblies, poses, key)
    write_atomically(index_path, json.dumps(variant_names).encode(), durable=True)
    return [Assembly(name) for name in variant_names]
