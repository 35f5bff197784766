"""Mesh repair: vertex welding, duplicate faces, winding order and shading normals."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from synth.core.assembly import (
    PER_CORNER_ARRAYS,
    AssemblyMetadata,
    Shape,
    ShapeInstances,
    compute_area_vectors,
    compute_norms,
    compute_start_indices,
    concatenate_shapes,
    normalise_vectors,
    select_triangles,
    split_shapes,
)
from synth.core.coplanar import compute_gap, drop_unused_shapes, separate_coplanar_faces
from synth.core.geometry import Array, Bools, Ints
from synth.core.mesh import MeshMaterial

# Adjacent facets of a coarsely meshed curve differ by up to 30 degrees, and a chamfer by 45.
_SMOOTH_COSINE = np.cos(np.radians(35))
_FLAT_COSINE = np.cos(np.radians(0.5))
_MAX_COPLANAR_ANGLE = 1e-3
_MAX_CAVITY_COUNT = 100
_MAX_DEVIATING_AREA_FRACTION = 0.1
_BACK_FACE_GAP = 5e-5  # of the shape's size
_BATCH_TRIANGLES = 200_000  # batching amortises NumPy's per-call overhead over small shapes
_HASH_MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


def _find_first_duplicates(*columns: Array) -> Ints:
    """Return, for each row of the 32-bit `columns`, the index of the first equal row."""
    keys = np.zeros(len(columns[0]), np.uint64)
    for column in columns:  # sorting one 64-bit hash is several times quicker than sorting rows
        keys = (keys + column.view(np.uint32)) * _HASH_MULTIPLIERS[0]
        keys = (keys ^ keys >> np.uint64(32)) * _HASH_MULTIPLIERS[1]
    order = np.argsort(keys)
    keys = keys[order]
    starts = np.flatnonzero(np.r_[True, keys[1:] != keys[:-1]])
    first = np.empty(len(order), np.int32)
    first[order] = np.repeat(np.minimum.reduceat(order, starts), np.diff(starts, append=len(order)))
    return first


def weld_vertices(vertices: Array, shape_of_vertex: Ints) -> Ints:
    """Return, for each vertex, the index of its shape's first vertex at the same position."""
    positions = vertices + np.float32(0)  # converts -0.0 to 0.0
    return _find_first_duplicates(*positions.T, shape_of_vertex.astype(np.int32))


def _label_components(node_count: int, sources: Ints, targets: Ints) -> Ints:
    """Return each node's connected component, in the graph with edges `sources` to `targets`."""
    adjacency = coo_array(
        (np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count)
    )
    return np.asarray(connected_components(adjacency, directed=False)[1])


def _sum_by_group(groups: Ints, vectors: Array, group_count: int = 0) -> Array:
    sums = [np.bincount(groups, column, group_count) for column in vectors.T]
    return np.column_stack(sums).astype(np.float32)


def _get_next_corners(corners: Ints) -> Ints:
    return np.asarray(corners + np.array([1, 1, -2], np.int32)[corners % 3])


@dataclass(frozen=True)
class _SharedEdges:
    """The manifold edges. Each is the pair of corners at which its two half-edges start."""

    first_corners: Ints
    second_corners: Ints
    is_inconsistent: Bools  # both half-edges have one direction, so the windings disagree

    @staticmethod
    def from_triangles(triangles: Ints) -> "_SharedEdges":
        starts, ends = triangles.ravel(), triangles.take([1, 2, 0], axis=1).ravel()
        first = _find_first_duplicates(np.minimum(starts, ends), np.maximum(starts, ends))
        second = np.flatnonzero((np.bincount(first)[first] == 2) & (first != np.arange(len(first))))
        return _SharedEdges(
            first[second], second.astype(np.int32), starts[first[second]] == starts[second]
        )


def _remove_duplicate_faces(mesh: Shape, sizes: Array, repair_counts: Counter[str]) -> Shape:
    """Remove coincident triangles, which Cycles renders black.

    An opposite-facing duplicate with another material is kept, and offset along its normal.
    """
    triangles = mesh["triangles"]
    sorted_triangles = np.sort(triangles, axis=1)
    first = _find_first_duplicates(*sorted_triangles.T)
    is_duplicate = first != np.arange(len(first))
    if not is_duplicate.any():
        return mesh
    repair_counts["doubled faces were merged"] += int(is_duplicate.sum())
    areas = compute_area_vectors(mesh["vertices"], triangles)
    has_other_material = mesh["surface_of_triangle"] != mesh["surface_of_triangle"][first]
    is_back_face = (
        is_duplicate & has_other_material & (np.einsum("ij,ij->i", areas, areas[first]) < 0)
    )
    # Each vertex is followed by a copy for back faces, which keeps them sorted by shape.
    vertices = mesh["vertices"].repeat(2, axis=0)
    back_vertices = triangles[is_back_face].ravel()
    directions = _sum_by_group(
        back_vertices,
        normalise_vectors(areas[is_back_face]).repeat(3, axis=0),
        len(mesh["vertices"]),
    )
    gaps = np.zeros(len(directions), np.float32)
    gaps[back_vertices] = sizes[mesh["shape_of_triangle"][is_back_face]].repeat(3) * _BACK_FACE_GAP
    vertices[1::2] += normalise_vectors(directions) * gaps[:, None]
    remapped = (triangles * 2 + is_back_face[:, None]).astype(np.int32)
    return select_triangles(
        mesh | {"vertices": vertices, "triangles": remapped}, is_back_face | ~is_duplicate
    )


def _compute_winding_number(corners: Array, point: Array) -> float:
    """Return 1 if the outward-facing `(t, 3, 3)` corners enclose `point`, and 0 if not."""
    a, b, c = normalise_vectors(corners - point.astype(float)).swapaxes(0, 1)
    cosines = 1 + np.vecdot(a, b) + np.vecdot(b, c) + np.vecdot(c, a)
    return float(np.arctan2(np.vecdot(a, np.cross(b, c)), cosines).sum() / (2 * np.pi))


def _find_cavities(mesh: Shape, bodies: Ints, volumes: Array) -> list[int]:
    """Return the inward-facing bodies that an outward-facing one of their shape encloses.

    `volumes` are signed, with the file's winding, and 0 for an open body.
    """
    cavities = []
    for body in np.argsort(volumes)[: min((volumes < 0).sum(), _MAX_CAVITY_COUNT)].tolist():
        first_triangle = (bodies == body).argmax()
        shape_slice = slice(
            *np.searchsorted(
                mesh["shape_of_triangle"], mesh["shape_of_triangle"][first_triangle] + np.arange(2)
            )
        )
        shells = mesh["triangles"][shape_slice][volumes[bodies[shape_slice]] > -volumes[body]]
        point = mesh["vertices"][mesh["triangles"][first_triangle]].mean(axis=0)
        if _compute_winding_number(mesh["vertices"][shells], point) > 0.5:
            cavities.append(body)
    return cavities


def _orient_bodies(mesh: Shape, edges: _SharedEdges, areas: Array) -> tuple[Bools, Bools]:
    """Return whether each triangle must be flipped, and whether its body is closed.

    A closed body faces outward, and a cavity inward. An open sheet keeps the winding of the
    majority of its area.
    """
    count = len(areas)
    first, second = edges.first_corners // 3, edges.second_corners // 3
    if edges.is_inconsistent.any():  # each triangle is two graph nodes: unchanged, and flipped
        sides = _label_components(
            2 * count,
            np.r_[first, first + count],
            np.r_[second + count * edges.is_inconsistent, second + count * ~edges.is_inconsistent],
        )
        bodies = np.minimum(sides[:count], sides[count:])
        is_flipped = sides[:count] > sides[count:]
    else:
        bodies = _label_components(count, first, second)
        is_flipped = np.zeros(count, bool)
    signs = np.where(is_flipped, -1.0, 1.0)
    triangle_counts = np.bincount(bodies)
    shared_edge_counts = np.bincount(bodies[first], minlength=len(triangle_counts))
    is_closed = 2 * shared_edge_counts >= 0.98 * 3 * triangle_counts
    corners = mesh["vertices"].take(mesh["triangles"][:, 0], axis=0)
    centroids = _sum_by_group(bodies, corners) / np.maximum(triangle_counts, 1)[:, None]
    cone_volumes = np.einsum("ij,ij->i", corners - centroids[bodies], areas)
    volumes = np.bincount(bodies, signs * cone_volumes)
    signed_areas = np.bincount(bodies, signs * compute_norms(areas))
    is_inverted = np.where(is_closed, volumes, signed_areas) < 0
    file_volumes = np.where(is_closed, np.bincount(bodies, cone_volumes), 0)
    is_inverted[_find_cavities(mesh, bodies, file_volumes)] ^= True
    return np.asarray(is_flipped != is_inverted[bodies]), is_closed[bodies]


def _label_patches(shape_of_triangle: Ints, edges: _SharedEdges, areas: Array) -> Ints:
    """Return each triangle's planar patch, as its first triangle's index within the shape."""
    normals = normalise_vectors(areas)
    first, second = edges.first_corners // 3, edges.second_corners // 3
    angles = compute_norms(normals.take(first, axis=0) - normals.take(second, axis=0))
    is_flat = (angles < _MAX_COPLANAR_ANGLE) & ~edges.is_inconsistent
    patches = _label_components(len(areas), first[is_flat], second[is_flat])
    first_of_patch = np.full(len(areas), len(areas))
    np.minimum.at(first_of_patch, patches, np.arange(len(areas)))
    patch_starts = first_of_patch[patches]
    return np.asarray(
        patch_starts
        - np.searchsorted(shape_of_triangle, np.arange(shape_of_triangle[-1] + 1))[
            shape_of_triangle
        ],
        np.int32,
    )


def _compute_crease_normals(mesh: Shape, edges: _SharedEdges, areas: Array) -> Array:
    """Return `(t, 3, 3)` corner normals. Area weights keep a flat face flat up to its fillets."""
    face_normals = normalise_vectors(areas)
    cosines = np.einsum(
        "ij,ij->i",
        *(
            face_normals.take(corners // 3, axis=0)
            for corners in (edges.first_corners, edges.second_corners)
        ),
    )
    is_smooth = (cosines > _SMOOTH_COSINE) & ~edges.is_inconsistent
    first, second = edges.first_corners[is_smooth], edges.second_corners[is_smooth]
    fans = _label_components(
        3 * len(areas),
        np.r_[first, _get_next_corners(first)],
        np.r_[_get_next_corners(second), second],
    )
    points = mesh["vertices"].take(mesh["triangles"], axis=0)
    sides = normalise_vectors(points.take([1, 2, 0], axis=1) - points)
    angles = np.arccos(-np.einsum("ijk,ijk->ij", sides, sides.take([2, 0, 1], axis=1)).clip(-1, 1))
    sums = _sum_by_group(fans, (areas[:, None] * angles[..., None]).reshape(-1, 3))
    return np.asarray(normalise_vectors(sums).take(fans, axis=0).reshape(-1, 3, 3))


def _select_corner_normals(
    mesh: Shape, edges: _SharedEdges, areas: Array, exact_normals: bool
) -> Array:
    """Return the file's corner normals, or crease normals where those are absent or implausible.

    A shape's normals are implausible if all are flat, or if they smooth over its sharp edges.
    """
    if "corner_normals" not in mesh:
        return _compute_crease_normals(mesh, edges, areas)
    normals = normalise_vectors(mesh["corner_normals"])
    shape_of_triangle = mesh["shape_of_triangle"]
    weights = compute_norms(areas)
    cosines = np.einsum("ijk,ik->ij", normals, normalise_vectors(areas))
    normals[cosines.sum(axis=1) < 0] *= -1
    min_cosines = abs(cosines).T.copy().min(axis=0)
    is_replaced = ~(min_cosines > 0)
    if not exact_normals:
        deviating_areas = np.bincount(shape_of_triangle, weights * (min_cosines < _SMOOTH_COSINE))
        fractions = deviating_areas / (np.bincount(shape_of_triangle, weights) + 1e-300)
        is_faceted = np.bincount(shape_of_triangle, weights * (min_cosines < _FLAT_COSINE)) == 0
        is_replaced |= ((fractions > _MAX_DEVIATING_AREA_FRACTION) | is_faceted)[shape_of_triangle]
    if is_replaced.any():
        normals[is_replaced] = _compute_crease_normals(mesh, edges, areas)[is_replaced]
    return normals


def _split_sharp_vertices(mesh: Shape, normals: Array) -> Shape:
    """Split vertices along sharp edges, where Cycles would blend their corners' normals."""
    normals = normals.reshape(-1, 3)
    corners = mesh["triangles"].ravel()
    x, y, z = np.rint(normals * 511 + 511).astype(np.int32).T
    first = _find_first_duplicates(corners, x | y << 10 | z << 20)
    is_kept = first == np.arange(len(first))
    return mesh | {
        "vertices": mesh["vertices"].take(corners[is_kept], axis=0),
        "normals": normals.compress(is_kept, axis=0),
        "triangles": (np.cumsum(is_kept, dtype=np.int32) - 1)[first].reshape(-1, 3),
    }


def _repair_batch(
    shapes: Sequence[Shape], exact_normals: bool, repair_counts: Counter[str]
) -> list[Shape]:
    mesh = concatenate_shapes(shapes)
    shape_indices = np.arange(len(shapes), dtype=np.int32)
    vertex_starts = compute_start_indices(shapes, "vertices")
    triangle_starts = compute_start_indices(shapes, "triangles")
    low = np.minimum.reduceat(mesh["vertices"], vertex_starts[:-1])
    high = np.maximum.reduceat(mesh["vertices"], vertex_starts[:-1])
    sizes = np.maximum((high - low).max(axis=1), 1e-20)
    mesh["shape_of_triangle"] = shape_indices.repeat(np.diff(triangle_starts))
    welded_indices = weld_vertices(mesh["vertices"], shape_indices.repeat(np.diff(vertex_starts)))
    mesh["triangles"] = welded_indices[mesh["triangles"]]
    a, b, c = mesh["triangles"].T
    is_kept = (a != b) & (b != c) & (c != a)
    if not is_kept.all():
        # A fully degenerate shape keeps one triangle, so that shape indices stay valid.
        is_kept[triangle_starts[:-1][np.bincount(mesh["shape_of_triangle"], is_kept) == 0]] = True
        mesh = select_triangles(mesh, is_kept)
    mesh = _remove_duplicate_faces(mesh, sizes, repair_counts)

    # Normalised by each shape's size, so that float32 holds the squared areas in any unit.
    areas = (
        compute_area_vectors(mesh["vertices"], mesh["triangles"])
        / sizes[mesh["shape_of_triangle"], None] ** 2
    )
    edges = _SharedEdges.from_triangles(mesh["triangles"])
    is_flipped, is_closed = _orient_bodies(mesh, edges, areas)
    if is_flipped.any():
        repair_counts["faces that pointed inward were turned"] += int(is_flipped.sum())
        for name in mesh.keys() & set(PER_CORNER_ARRAYS):
            mesh[name] = mesh[name].copy()
            mesh[name][is_flipped] = mesh[name][is_flipped][:, ::-1]
        areas[is_flipped] *= -1
        edges = _SharedEdges.from_triangles(mesh["triangles"])
    mesh["patches"] = _label_patches(mesh["shape_of_triangle"], edges, areas)
    mesh["is_two_sided"] = ~is_closed
    mesh = _split_sharp_vertices(mesh, _select_corner_normals(mesh, edges, areas, exact_normals))
    mesh.pop("corner_normals", None)
    triangle_starts = np.searchsorted(mesh.pop("shape_of_triangle"), np.arange(len(shapes) + 1))
    # Vertices are now numbered by first use, so a shape's first corner is its first vertex.
    first_vertices = np.minimum.reduceat(mesh["triangles"].ravel(), 3 * triangle_starts[:-1])
    return split_shapes(mesh, np.r_[first_vertices, len(mesh["vertices"])], triangle_starts)


def _iter_batches(shapes: Sequence[Shape]) -> Iterator[Sequence[Shape]]:
    batch_of_shape = compute_start_indices(shapes, "triangles")[:-1] // _BATCH_TRIANGLES
    for shape_indices in np.split(
        np.arange(len(shapes)), np.flatnonzero(np.diff(batch_of_shape)) + 1
    ):
        yield shapes[int(shape_indices[0]) : int(shape_indices[-1]) + 1]


def repair_shapes(
    shapes: Sequence[Shape], *, exact_normals: bool = False
) -> tuple[list[Shape], list[str]]:
    """Return the repaired shapes, with vertex normals, and a message for each kind of repair."""
    repair_counts = Counter[str]()
    repaired_shapes = [
        shape
        for batch in _iter_batches(shapes)
        for shape in _repair_batch(batch, exact_normals, repair_counts)
    ]
    return repaired_shapes, [
        f"{count:,} {description}." for description, count in repair_counts.items()
    ]


def separate_overlaps(
    shapes: list[Shape],
    instances: ShapeInstances,
    metadata: AssemblyMetadata,
    materials: Sequence[MeshMaterial],
) -> tuple[list[Shape], ShapeInstances, list[str]]:
    """Return the shapes and instances with coplanar overlaps separated, and repair messages."""
    is_translucent = np.array(
        [material.opacity < 1 or material.transmission > 0 for material in materials]
    )
    if is_translucent.any():  # a face that touches its back is visible
        for shape in shapes:
            shape["is_two_sided"] |= is_translucent[shape["surface_of_triangle"]]
    gap = compute_gap(max(metadata.extents), has_unit=metadata.unit_m is not None)
    shapes, instances, moved_count = separate_coplanar_faces(shapes, instances, gap)
    repairs = [f"{moved_count:,} faces that overlapped coplanar ones were inset."]
    return *drop_unused_shapes(shapes, instances), repairs if moved_count else []
