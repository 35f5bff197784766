"""Silhouette edges: the mesh edges between front-facing and back-facing triangles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from synth.core.camera import Camera, Lens
from synth.core.frame_spec import Placement
from synth.core.geometry import Floats, Ints, transform_points
from synth.core.mesh import Mesh

INSET_PX = 0.05
SAMPLE_SPACING_PX = 0.5
_MAX_STRAIGHT_LENGTH_PX = 4  # lens distortion is negligible over this length


@dataclass(frozen=True)
class _Topology:
    planes: Floats  # (t, 4): each triangle's normal and offset
    edges: Ints  # (e, 3): each unique edge's endpoints, and the opposite vertex of one triangle
    faces: Ints  # (e, 2): the adjacent triangles
    irregular_edges: Ints  # boundary or non-manifold, or between triangles of opposite winding


_topology_cache: WeakKeyDictionary[Mesh, _Topology] = WeakKeyDictionary()


def _weld_triangles(mesh: Mesh) -> Ints:
    """Return the triangles with one vertex index per position, as exporters duplicate vertices."""
    order = np.lexsort(mesh.vertices.T)
    is_first = np.r_[True, np.diff(mesh.vertices[order], axis=0).any(axis=1)]
    canonical_indices = np.empty(len(order), dtype=np.int32)
    canonical_indices[order] = order[is_first][np.cumsum(is_first) - 1]
    return canonical_indices[mesh.triangles]


def _compute_topology(mesh: Mesh) -> _Topology:
    if mesh not in _topology_cache:
        triangles = _weld_triangles(mesh)
        a, b, c = (mesh.vertices[corner].astype(float) for corner in triangles.T)
        normals = np.cross(b - a, c - a)
        planes = np.column_stack([normals, -np.einsum("ij,ij->i", normals, a)])
        half_edges = triangles[:, [[0, 1, 2], [1, 2, 0], [2, 0, 1]]].reshape(-1, 3)
        tails, heads = half_edges[:, 0], half_edges[:, 1]
        keys = np.minimum(tails, heads).astype(np.int64) << 32 | np.maximum(tails, heads)
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        face_counts = np.diff(starts, append=len(order))
        first, last = order[starts], order[starts + face_counts - 1]
        faces = np.column_stack([first, last]) // 3
        is_degenerate = ~normals.any(axis=1)  # such a triangle has no orientation
        is_irregular = (face_counts != 2) | (tails[first] == tails[last])
        irregular_edges = np.flatnonzero(is_irregular | is_degenerate[faces].any(axis=1))
        _topology_cache[mesh] = _Topology(planes, half_edges[first], faces, irregular_edges)
    return _topology_cache[mesh]


@dataclass(frozen=True)
class SilhouetteEdges:
    """Line segments in camera coordinates. Each field has shape `(n, 3)`."""

    starts: Floats
    ends: Floats
    inward_offsets: Floats  # perpendicular to the segment, up to its triangle's opposite vertex

    @staticmethod
    def from_placements(placements: Sequence[Placement], camera: Camera) -> SilhouetteEdges:
        cam_from_world = np.linalg.inv(camera.world_from_cam)
        triangles = []
        for placement in placements:
            topology = _compute_topology(placement.mesh)
            cam_from_mesh = cam_from_world @ placement.world_from_mesh
            is_front = topology.planes @ np.linalg.inv(cam_from_mesh)[:, 3] > 0
            is_silhouette = is_front[topology.faces[:, 0]] != is_front[topology.faces[:, 1]]
            is_silhouette[topology.irregular_edges] = True
            points = placement.mesh.vertices[topology.edges[is_silhouette].ravel()]
            triangles.append(transform_points(cam_from_mesh, points).reshape(-1, 3, 3))
        starts, ends, apexes = np.concatenate(triangles).transpose(1, 0, 2)
        vectors, offsets = ends - starts, apexes - starts
        fractions = (offsets * vectors).sum(axis=1) / ((vectors * vectors).sum(axis=1) + 1e-300)
        return SilhouetteEdges(starts, ends, offsets - vectors * fractions[:, None])

    def clip_to_window(self, window_xy: Floats, camera: Camera) -> SilhouetteEdges:
        """Return the parts that lie beyond the near plane and project into `window_xy`."""
        lens = camera.lens
        (left, top), (right, bottom) = lens.unproject_bounds(window_xy)
        normals = np.array(
            [[1, 0, -left], [-1, 0, right], [0, 1, -top], [0, -1, bottom], [0, 0, 1]]
        )
        offsets = np.array([0, 0, 0, 0, -camera.near_m])
        clipped = self._clip_segments(lambda points: points @ normals.T + offsets)
        if not lens.distortion:
            return clipped

        def compute_margins(points: Floats) -> Floats:
            image_xy = lens.project(points)
            margins_px = np.hstack([image_xy - window_xy[0], window_xy[1] - image_xy])
            return np.asarray(margins_px * points[:, 2:])

        points, segment_indices = clipped._subdivide_segments(lens, _MAX_STRAIGHT_LENGTH_PX)
        starts = np.flatnonzero(segment_indices[:-1] == segment_indices[1:])
        inward_offsets = clipped.inward_offsets[segment_indices[starts]]
        subdivided = SilhouetteEdges(points[starts], points[starts + 1], inward_offsets)
        return subdivided._clip_segments(compute_margins)

    def _clip_segments(self, compute_margins: Callable[[Floats], Floats]) -> SilhouetteEdges:
        """Return the parts where no margin is negative. Margins must be linear along a segment."""
        start_margins, end_margins = compute_margins(self.starts), compute_margins(self.ends)
        with np.errstate(divide="ignore", invalid="ignore"):
            crossings = start_margins / (start_margins - end_margins)
        entries = np.where(start_margins < 0, crossings, 0).max(axis=1)
        exits = np.where(end_margins < 0, crossings, 1).min(axis=1)
        is_kept = (entries <= exits) & ~((start_margins < 0) & (end_margins < 0)).any(axis=1)
        starts, vectors = self.starts[is_kept], (self.ends - self.starts)[is_kept]
        return SilhouetteEdges(
            starts + vectors * entries[is_kept, None],
            starts + vectors * exits[is_kept, None],
            self.inward_offsets[is_kept],
        )

    def project_endpoints(self, lens: Lens) -> Floats:
        return lens.project(np.concatenate([self.starts, self.ends]))

    def compute_lengths_px(self, lens: Lens) -> Floats:
        return np.asarray(np.hypot(*(lens.project(self.ends) - lens.project(self.starts)).T))

    def _subdivide_segments(self, lens: Lens, spacing_px: float) -> tuple[Floats, Ints]:
        """Return points evenly spaced in the image, with endpoints, and their segment indices."""
        counts = (self.compute_lengths_px(lens) / spacing_px).astype(int) + 2
        indices = np.repeat(np.arange(len(counts)), counts)
        ranks = np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
        image_fractions = ranks / (counts - 1)[indices]
        starts, ends = self.starts[indices], self.ends[indices]
        end_weights = image_fractions * starts[:, 2]  # perspective-correct interpolation
        fractions = end_weights / (end_weights + (1 - image_fractions) * ends[:, 2])
        return starts + (ends - starts) * fractions[:, None], indices

    def sample_points(self, lens: Lens, spacing_px: float) -> tuple[Floats, Floats]:
        """Return `(n, 3)` points along the edges, and the length in pixels that each represents.

        Points are inset by `INSET_PX`, so that a ray to one does not graze an adjacent object.
        """
        points, indices = self._subdivide_segments(lens, spacing_px)
        insets_m = INSET_PX * points[:, 2] / lens.pinhole.fx
        widths_m = np.linalg.norm(self.inward_offsets, axis=1)[indices] + 1e-300
        points += self.inward_offsets[indices] * np.minimum(insets_m / widths_m, 0.5)[:, None]
        return points, (self.compute_lengths_px(lens) / np.bincount(indices))[indices]
