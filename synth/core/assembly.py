"""A cached model file: its distinct shapes, their instances and the node tree."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from synth.core.geometry import (
    Array,
    Floats,
    Ints,
    Vector,
    compute_bounds,
    make_euler_rotation,
    transform_points,
)
from synth.core.mesh import CORNER_ARRAYS, Mesh, MeshMaterial
from synth.utils.errors import SynthError

MAX_TRIANGLES = 25_000_000
MAX_PARTS = 100_000
Z_UP_FROM = {
    "x": make_euler_rotation([0, -np.pi / 2, 0]).round(),
    "y": make_euler_rotation([np.pi / 2, 0, 0]).round(),
    "z": np.eye(4),
}

# The arrays of one mesh, named as `Mesh` names them.
Shape = dict[str, Array]
VERTEX_ARRAYS = ("vertices", "normals", "offsets")
# Only an assembly holds these and "offsets", for `synth.core.coplanar`. A triangle's patch is
# labelled by the index of its first triangle within the shape.
_PATCH_ARRAYS = ("patches", "is_two_sided")
_CORNER_DEFAULTS = CORNER_ARRAYS | {"corner_normals": (3, 0)}  # width and fill value
PER_CORNER_ARRAYS = ("triangles", *_CORNER_DEFAULTS)


@dataclass
class AssemblyMetadata:
    """A model file's properties and import statistics. The cache stores the field names."""

    unit_m: float | None = None  # as declared; the instance matrices already apply it and `up`
    up: str | None = None
    names: list[str] = field(default_factory=list)  # of the nodes: parts and subassemblies
    parents: list[int] = field(default_factory=list)  # an earlier node, or -1
    textures: list[str] = field(default_factory=list)
    missing_textures: list[str] = field(default_factory=list)
    missing_library: str | None = None  # of an OBJ file's materials
    repairs: list[str] = field(default_factory=list)
    triangles: int = 0  # over all instances
    area: float = 0.0
    extents: list[float] = field(default_factory=list)
    centre: list[float] = field(
        default_factory=list
    )  # of the bounding box, in the file's coordinates
    # The origin of the instance matrices. It is non-zero only for a model far from its origin.
    origin: list[float] = field(default_factory=lambda: [0.0] * 3)
    warnings: list[str] = field(default_factory=list)  # defects that cannot be repaired


@dataclass(frozen=True)
class ShapeInstances:
    """The shape index, node index and transform of each instance."""

    shapes: Ints  # (c,)
    nodes: Ints  # (c,)
    matrices: Floats  # (c, 4, 4)


def validate_model_size(triangle_count: int = 0, part_count: int = 0) -> None:
    """Raise `SynthError` if a count exceeds its limit. The caller prefixes the file's name."""
    if triangle_count > MAX_TRIANGLES:
        raise SynthError(
            f"has {triangle_count:,} triangles, over the limit of {MAX_TRIANGLES:,}. "
            "Export it with a coarser mesh."
        )
    if part_count > MAX_PARTS:
        raise SynthError(
            f"is over the limit of {MAX_PARTS:,} parts. Export it without its small parts."
        )


def compute_area_vectors(vertices: Array, triangles: Array) -> Array:
    """Return `(t, 3)` normals, each with a length of twice its triangle's area."""
    a, b, c = (vertices.take(corner, axis=0) for corner in triangles.T)
    b -= a
    c -= a
    # `np.cross` copies its inputs, and its overhead dominates for a small shape.
    for axis in range(3):
        np.subtract(
            b[:, axis - 2] * c[:, axis - 1], b[:, axis - 1] * c[:, axis - 2], out=a[:, axis]
        )
    return np.asarray(a)


def compute_norms(vectors: Array) -> Array:
    return np.asarray(np.sqrt(np.einsum("...i,...i->...", vectors, vectors)))


def normalise_vectors(vectors: Array) -> Array:
    return np.asarray(vectors / (compute_norms(vectors)[..., None] + 1e-30))


def compute_cofactors(matrix: Floats) -> Floats:
    """Return the normal matrix. Unlike the inverse transpose, it exists for a singular `matrix`."""
    return np.cross(matrix[..., [1, 2, 0], :3], matrix[..., [2, 0, 1], :3])


def convert_quaternion(xyzw: Vector) -> Floats:
    """Return the 4x4 rotation of a quaternion, which is normalised first."""
    x, y, z, w = np.divide(xyzw, math.hypot(*xyzw) or 1)
    cross = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    matrix = np.eye(4)
    matrix[:3, :3] += 2 * (w * cross + cross @ cross)
    return matrix


def compute_start_indices(shapes: Sequence[Shape], name: str) -> Ints:
    """Return each shape's offset in the concatenated array `name`, and then the total length."""
    return np.cumsum([0, *(len(shape[name]) for shape in shapes)])


def concatenate_shapes(shapes: Sequence[Shape]) -> Shape:
    """Merge `shapes` into one, with default values for the arrays that some lack."""
    if len(shapes) == 1:
        return dict(shapes[0])

    def get_array(shape: Shape, name: str, start: int) -> Array:
        if name == "offsets" and name not in shape:
            return np.zeros_like(shape["vertices"])
        if name not in shape:
            width, value = _CORNER_DEFAULTS[name]
            return np.full((len(shape["triangles"]), 3, width), value, np.float32)
        return shape[name] + start if name == "triangles" else shape[name]

    starts = compute_start_indices(shapes, "vertices").tolist()
    return {
        name: np.concatenate(
            [get_array(shape, name, start) for shape, start in zip(shapes, starts, strict=False)]
        )
        for name in sorted({name for shape in shapes for name in shape})
    }


def split_shapes(concatenated: Shape, vertex_starts: Ints, triangle_starts: Ints) -> list[Shape]:
    """Invert `concatenate_shapes`."""
    shapes = []
    for vertex_range, triangle_range in zip(
        pairwise(vertex_starts.tolist()), pairwise(triangle_starts.tolist()), strict=True
    ):
        shape = {
            name: values[slice(*vertex_range if name in VERTEX_ARRAYS else triangle_range)]
            for name, values in concatenated.items()
        }
        shapes.append(shape | {"triangles": shape["triangles"] - vertex_range[0]})
    return shapes


def select_triangles(shape: Shape, selection: Array | slice = np.s_[:]) -> Shape:
    """Return the selected triangles, and only the vertices that they use."""
    subset = {
        name: values if name in VERTEX_ARRAYS else values[selection]
        for name, values in shape.items()
    }
    is_used = np.zeros(len(shape["vertices"]), bool)
    is_used[subset["triangles"]] = True
    if not is_used.all():
        subset |= {name: subset[name][is_used] for name in VERTEX_ARRAYS if name in subset}
        subset["triangles"] = (np.cumsum(is_used, dtype=np.int32) - 1)[subset["triangles"]]
    return subset


def measure_assembly(
    metadata: AssemblyMetadata, shapes: Sequence[Shape], instances: ShapeInstances
) -> AssemblyMetadata:
    """Return `metadata` with the triangle count, area and bounds of all the instances."""
    counts = np.diff(compute_start_indices(shapes, "triangles"))
    triangle_count = int(counts[instances.shapes].sum())
    validate_model_size(triangle_count)
    areas = [
        compute_area_vectors(shape["vertices"].astype(float), shape["triangles"])
        for shape in shapes
    ]
    area = 0.0
    bounds = []
    for shape_index, matrix, normal_matrix in zip(
        instances.shapes, instances.matrices, compute_cofactors(instances.matrices), strict=True
    ):
        area += float(compute_norms(areas[shape_index] @ normal_matrix.T).sum()) / 2
        bounds.append(compute_bounds(transform_points(matrix, shapes[shape_index]["vertices"])))
    low, high = compute_bounds(np.concatenate(bounds))
    extents = (high - low).tolist()
    centre = ((low + high) / 2 + metadata.origin).tolist()
    return replace(metadata, triangles=triangle_count, area=area, extents=extents, centre=centre)


class Assembly(Mesh):
    """A mesh whose arrays concatenate the distinct shapes, each in its local frame."""

    @staticmethod
    def write(
        path: Path,
        shapes: Sequence[Shape],
        instances: ShapeInstances,
        metadata: AssemblyMetadata,
        materials: list[MeshMaterial],
        textures: dict[str, Array],
    ) -> None:
        index_arrays: dict[str, Array] = {
            "vertex_starts": compute_start_indices(shapes, "vertices"),
            "triangle_starts": compute_start_indices(shapes, "triangles"),
            "facts": np.frombuffer(json.dumps(asdict(metadata)).encode(), np.uint8),
        }
        Mesh.save(
            path, concatenate_shapes(shapes) | index_arrays | vars(instances) | textures, materials
        )

    @cached_property
    def metadata(self) -> AssemblyMetadata:
        return AssemblyMetadata(**json.loads(self.read_array("facts").tobytes()))

    @cached_property
    def instances(self) -> ShapeInstances:
        return ShapeInstances(*map(self.read_array, ("shapes", "nodes", "matrices")))

    def _read_arrays(self, *extra_names: str) -> tuple[Shape, Ints, Ints]:
        with np.load(self.path) as arrays:
            names = (*VERTEX_ARRAYS, *PER_CORNER_ARRAYS, "surface_of_triangle", *extra_names)
            concatenated = {name: arrays[name] for name in names if name in arrays}
            return concatenated, arrays["vertex_starts"], arrays["triangle_starts"]

    def read_shapes(self) -> list[Shape]:
        """Return the shapes as they render, with coplanar faces separated."""
        concatenated, vertex_starts, triangle_starts = self._read_arrays()
        if "offsets" in concatenated:
            concatenated["vertices"] += concatenated.pop("offsets")
        return split_shapes(concatenated, vertex_starts, triangle_starts)

    def read_source_shapes(self) -> list[Shape]:
        """Return the shapes with their patches, and with "offsets" not yet applied."""
        return split_shapes(*self._read_arrays(*_PATCH_ARRAYS))

    def read_textures(self, materials: Sequence[MeshMaterial]) -> dict[str, Array]:
        return {
            name: self.read_array(name)
            for material in materials
            for name in material.resource_names
        }
