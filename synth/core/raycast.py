"""Exact ray queries against placed meshes, on Embree."""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from embreex.mesh_construction import TriangleMesh
from embreex.rtcore import EmbreeDevice
from embreex.rtcore_scene import EmbreeScene

from synth.core.frame_spec import Placement
from synth.core.geometry import Floats, Ints, transform_points
from synth.core.mesh import Mesh

_bvh_by_mesh: WeakKeyDictionary[Mesh, Any] = WeakKeyDictionary()
_get_device = cache(EmbreeDevice)


def _get_bvh(mesh: Mesh) -> Any:
    if mesh not in _bvh_by_mesh:
        _bvh_by_mesh[mesh] = EmbreeScene(_get_device(), robust=True)
        TriangleMesh(_bvh_by_mesh[mesh], mesh.vertices, mesh.triangles)
    return _bvh_by_mesh[mesh]


def _run_query(placement: Placement, origins: Floats, directions: Floats, **options: Any) -> Any:
    mesh_from_world = np.linalg.inv(placement.world_from_mesh)
    return _get_bvh(placement.mesh).run(
        transform_points(mesh_from_world, origins).astype(np.float32),
        (directions @ mesh_from_world[:3, :3].T).astype(np.float32),
        **options,
    )


def intersect_placement(
    placement: Placement, origins: Floats, directions: Floats
) -> tuple[Floats, Ints, Floats]:
    """Return each ray's distance (inf for a miss), triangle index and `(2,)` barycentric UV."""
    hits = _run_query(placement, origins, directions, output=1)
    distances = np.where(hits["primID"] >= 0, hits["tfar"], np.inf)
    return distances, hits["primID"], np.column_stack([hits["u"], hits["v"]])


def compute_hit_distances(
    placements: Iterable[Placement], origins: Floats, directions: Floats
) -> Floats:
    """Return each ray's first-hit distance, in multiples of its direction, or inf for a miss.

    `origins` and `directions` are `(n, 3)`, in world coordinates.
    """
    nearest = np.full(len(origins), np.inf)
    if not len(origins):
        return nearest
    for placement in placements:
        distances = _run_query(placement, origins, directions, query="DISTANCE")
        np.minimum(
            nearest, distances, out=nearest, where=distances < 1e36
        )  # Embree returns 1e37 for a miss
    return nearest
