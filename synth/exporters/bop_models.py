"""BOP object ids, PLY models and amodal masks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from synth.cad.model import extract_rigid_transform
from synth.core.colour import encode_srgb8
from synth.core.frame_spec import FrameSpec, Instance, Placement
from synth.core.geometry import (
    Bools,
    Floats,
    Ints,
    Pinhole,
    Pixels,
    compute_bounds,
    transform_points,
)
from synth.core.raycast import compute_hit_distances

ShapeKey = tuple[tuple[Path, bytes], ...]

MM_PER_M = 1000
_DIRECTION_COUNT = 1024
_MAX_RAYS_PER_BATCH = 2**18

_PLY_HEADER = """\
ply
format binary_little_endian 1.0
element vertex {}
property float x
property float y
property float z
property float nx
property float ny
property float nz
property uchar red
property uchar green
property uchar blue
element face {}
property list uchar int vertex_indices
end_header
"""


@dataclass(frozen=True)
class RigidBody:
    """Meshes with fixed relative poses."""

    class_id: int
    placements: tuple[Placement, ...]
    world_from_body: Floats

    def get_local_placements(self) -> list[Placement]:
        """Return the placements with their poses in the body's frame."""
        body_from_world = np.linalg.inv(self.world_from_body)
        return [
            replace(placement, world_from_mesh=body_from_world @ placement.world_from_mesh)
            for placement in self.placements
        ]

    @property
    def shape_key(self) -> ShapeKey:
        """A key that is equal for copies of one object in any pose."""
        # The offset moves the quantisation boundaries away from round numbers.
        return tuple(
            sorted(
                (
                    placement.mesh.path,
                    np.floor(placement.world_from_mesh * 1e9 + 0.381966).tobytes(),
                )
                for placement in self.get_local_placements()
            )
        )


def iter_instance_bodies(frame: FrameSpec) -> Iterator[tuple[Instance, RigidBody]]:
    placements_by_pass_id = defaultdict(list)
    for placement in frame.placements:
        placements_by_pass_id[placement.pass_id].append(placement)
    for instance in frame.instances:
        yield (
            instance,
            RigidBody(
                instance.class_id,
                tuple(placements_by_pass_id[instance.pass_id]),
                instance.world_from_model,
            ),
        )


def _split_body(body: RigidBody) -> list[RigidBody]:
    return [
        RigidBody(body.class_id, (placement,), extract_rigid_transform(placement.world_from_mesh))
        for placement in body.placements
    ]


class BopObjectIndex:
    """Assigns BOP object ids to the objects in `frames`.

    A rigid scene entry is one object. An entry whose joints or children vary has no single
    model, so each of its meshes is a separate object.
    """

    def __init__(
        self, frames: Iterable[FrameSpec], entries: Sequence[str], class_count: int
    ) -> None:
        first_bodies: dict[str, RigidBody] = {}
        shapes: dict[str, ShapeKey] = {}
        parts: dict[str, dict[ShapeKey, RigidBody]] = defaultdict(dict)
        self.non_rigid_entries: set[str] = set()
        for frame in frames:
            for instance, body in iter_instance_bodies(frame):
                first_bodies.setdefault(instance.entry, body)
                if shapes.setdefault(instance.entry, shape := body.shape_key) != shape:
                    self.non_rigid_entries.add(instance.entry)
                for part in _split_body(body):
                    parts[instance.entry].setdefault(part.shape_key, part)

        self.objects: dict[int, tuple[str, RigidBody]] = {}  # by id: the first entry, and one copy
        self._ids: dict[tuple[int, ShapeKey], int] = {}
        last_extra_id = class_count
        for entry in sorted(first_bodies, key=entries.index):
            bodies = (
                parts[entry]
                if entry in self.non_rigid_entries
                else {shapes[entry]: first_bodies[entry]}
            )
            for shape, body in sorted(bodies.items(), key=lambda pair: pair[0]):
                if (body.class_id, shape) not in self._ids:
                    if (obj_id := body.class_id + 1) in self.objects:
                        last_extra_id += 1
                        obj_id = last_extra_id
                    self._ids[body.class_id, shape] = obj_id
                    self.objects[obj_id] = entry, body

    def iter_objects(self, frame: FrameSpec) -> Iterator[list[tuple[int, RigidBody]]]:
        """Yield the `(object id, body)` pairs of each instance of `frame`."""
        for instance, body in iter_instance_bodies(frame):
            parts = _split_body(body) if instance.entry in self.non_rigid_entries else [body]
            yield [(self._ids[part.class_id, part.shape_key], part) for part in parts]


def _compute_vertex_colours(placement: Placement) -> Pixels:
    mesh = placement.mesh
    corner_colours = np.empty((*mesh.triangles.shape, 3), np.float32)
    material_indices = mesh.read_array("surface_of_triangle")
    for material_index, material in enumerate(mesh.materials):
        has_material = material_indices == material_index
        corner_colours[has_material] = placement.material_override.rgb or material.rgb
        if material.vertex_colours and not placement.material_override.rgb:
            corner_colours[has_material] *= mesh.read_array("colours")[has_material, :, :3]
        if not placement.material_override.rgb:
            if colour_map := material.get_map("colour"):
                corner_colours[has_material] *= mesh.sample_corners(colour_map, has_material)
            emission_map = material.get_map("emission")
            emission = mesh.sample_corners(emission_map, has_material) if emission_map else 1
            corner_colours[has_material] += np.multiply(material.emission, emission)
    colours = np.zeros((len(mesh.vertices), 3), np.float32)
    colours[mesh.triangles] = corner_colours
    return encode_srgb8(colours, 0)


def _compute_vertex_normals(vertices: Floats, triangles: Ints) -> Floats:
    a, b, c = vertices[triangles.T]
    normals = np.zeros_like(vertices)
    np.add.at(normals, triangles, np.cross(b - a, c - a)[:, None])
    normals[~normals.any(axis=1), 2] = 1  # opposite faces cancel
    return np.asarray(normals / np.linalg.norm(normals, axis=1, keepdims=True))


def compute_diameter(points: Floats) -> float:
    """Return the maximum distance between `(n, 3)` points, within 0.2% and in linear time."""
    # The directions are a Fibonacci lattice on a hemisphere.
    azimuths = np.arange(_DIRECTION_COUNT) * np.pi * (3 - 5**0.5)
    z = (np.arange(_DIRECTION_COUNT) + 0.5) / _DIRECTION_COUNT
    radii = np.sqrt(1 - z * z)
    directions = np.column_stack([radii * np.cos(azimuths), radii * np.sin(azimuths), z])
    projections = (points @ direction for direction in directions)
    extreme_pairs = points[
        [(projection.argmin(), projection.argmax()) for projection in projections]
    ]
    endpoint = extreme_pairs[
        np.linalg.norm(extreme_pairs[:, 0] - extreme_pairs[:, 1], axis=1).argmax(), 0
    ]
    for _ in range(4):
        distances = np.linalg.norm(points - endpoint, axis=1)
        endpoint = points[distances.argmax()]
    return float(distances.max())


@dataclass(frozen=True)
class BopModel:
    ply: bytes
    info: dict[str, float]
    centre_m: Floats  # in the body's frame: BOP's origin is the bounding box's centre


def build_model(body: RigidBody) -> BopModel:
    placements = body.get_local_placements()
    points = []
    faces = []
    vertex_offset = 0
    for placement in placements:
        winding = -1 if np.linalg.det(placement.world_from_mesh) < 0 else 1  # a mirrored mesh
        points.append(placement.compute_world_vertices())
        faces.append(placement.mesh.triangles[:, ::winding] + vertex_offset)
        vertex_offset += len(points[-1])
    vertices_m = np.concatenate(points)
    triangles = np.concatenate(faces)
    centre_m = compute_bounds(vertices_m).mean(axis=0)
    vertices = (vertices_m - centre_m) * MM_PER_M

    vertex_rows = np.empty(
        len(vertices), [("xyz", "<f4", 3), ("normal", "<f4", 3), ("rgb", "u1", 3)]
    )
    vertex_rows["xyz"] = vertices
    vertex_rows["normal"] = _compute_vertex_normals(vertices, triangles)
    vertex_rows["rgb"] = np.concatenate(
        [_compute_vertex_colours(placement) for placement in placements]
    )
    face_rows = np.empty(len(triangles), [("count", "u1"), ("corners", "<i4", 3)])
    face_rows["count"] = 3
    face_rows["corners"] = triangles
    header = _PLY_HEADER.format(len(vertices), len(triangles)).encode()

    low, high = compute_bounds(vertices)
    info = {"diameter": compute_diameter(vertices)}
    for key, values in (("min", low), ("size", high - low)):
        info |= {f"{key}_{axis}": float(value) for axis, value in zip("xyz", values, strict=True)}
    return BopModel(header + vertex_rows.tobytes() + face_rows.tobytes(), info, centre_m)


@dataclass(frozen=True)
class Viewpoint:
    pinhole: Pinhole
    cam_from_world: Floats

    def compute_depths(self, body: RigidBody, columns: Ints, rows: Ints) -> Floats:
        """Return the depth of `body` at each pixel centre, or inf where the ray misses it."""
        world_from_cam = np.linalg.inv(self.cam_from_world)
        directions = (
            self.pinhole.unproject(np.column_stack([columns, rows]) + 0.5)
            @ world_from_cam[:3, :3].T
        )
        return compute_hit_distances(
            body.placements, np.tile(world_from_cam[:3, 3], (len(rows), 1)), directions
        )


def compute_amodal_mask(
    viewpoint: Viewpoint, body: RigidBody, visible_mask: Bools
) -> tuple[Bools, list[int], int]:
    """Return the amodal mask within the image, its `[x, y, width, height]` box and its area.

    The box and the area include up to one image size beyond each edge, as BOP defines them.
    """
    size = np.array([viewpoint.pinhole.width, viewpoint.pinhole.height])
    points = transform_points(
        viewpoint.cam_from_world,
        np.concatenate([placement.compute_world_vertices() for placement in body.placements]),
    )
    window = np.array([-size, 2 * size])
    if points[:, 2].min() > 0:
        window = (compute_bounds(viewpoint.pinhole.project(points)) + np.array([[-1], [2]])).clip(
            *window
        )
    (left, top), (right, bottom) = window.astype(int).tolist()

    # The visible mask includes sub-pixel features that rays through pixel centres miss.
    canvas = np.zeros((3 * size[1], 3 * size[0]), bool)
    amodal_mask = canvas[size[1] : 2 * size[1], size[0] : 2 * size[0]]
    amodal_mask[:] = visible_mask
    crop = canvas[top + size[1] : bottom + size[1], left + size[0] : right + size[0]]
    band_height = max(1, _MAX_RAYS_PER_BATCH // crop.shape[1])
    for band_top in range(0, len(crop), band_height):
        band = crop[band_top : band_top + band_height]
        rows, columns = np.indices(band.shape).reshape(2, -1)
        depths = viewpoint.compute_depths(body, columns + left, rows + top + band_top)
        band |= np.isfinite(depths).reshape(band.shape)
    x, y, width, height = cv2.boundingRect(crop.astype(np.uint8))
    return amodal_mask, [x + left, y + top, width, height], int(np.count_nonzero(crop))


def split_mask_by_body(
    viewpoint: Viewpoint, bodies: Sequence[RigidBody], visible_mask: Bools
) -> Iterator[Bools]:
    """Yield a mask for each of `bodies`: the pixels of `visible_mask` where it is nearest."""
    if len(bodies) == 1:
        yield visible_mask
        return
    rows, columns = np.nonzero(visible_mask)
    min_depths = np.full(len(rows), np.inf)
    body_indices = np.full(len(rows), -1)
    for body_index, body in enumerate(bodies):
        depths = viewpoint.compute_depths(body, columns, rows)
        body_indices[depths < min_depths] = body_index
        np.minimum(min_depths, depths, out=min_depths)
    for body_index in range(len(bodies)):
        body_mask = np.zeros_like(visible_mask)
        body_mask[rows, columns] = body_indices == body_index
        yield body_mask
