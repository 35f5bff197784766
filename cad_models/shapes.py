"""Solids in millimetres. Unless stated otherwise each is centred on Z and stands on z = 0."""

from collections.abc import Sequence

import numpy as np
import shapely
from manifold3d import CrossSection, Manifold, Mesh

type Point2 = tuple[float, float]
type Point3 = tuple[float, float, float]


def make_circle(radius: float, x: float = 0, y: float = 0, segments: int = 32) -> shapely.Polygon:
    return shapely.Point(x, y).buffer(radius, quad_segs=segments // 4)


def make_rectangle(length: float, width: float, corner_radius: float = 0) -> shapely.Polygon:
    x, y = length / 2 - corner_radius, width / 2 - corner_radius
    return shapely.box(-x, -y, x, y).buffer(corner_radius, quad_segs=6 if corner_radius > 9 else 3)


def make_belt_outline(start_radius: float, end_radius: float, length: float) -> shapely.Polygon:
    """Return the outline of a belt around two circles, at x = 0 and x = `length`."""
    ends = [make_circle(start_radius, segments=48), make_circle(end_radius, length, segments=48)]
    return shapely.union_all(ends).convex_hull


def extrude_outline(outline: shapely.Geometry, height: float) -> Manifold:
    return _make_cross_section(outline).extrude(height)


def make_box(length: float, width: float, height: float, corner_radius: float = 0) -> Manifold:
    return extrude_outline(make_rectangle(length, width, corner_radius), height)


def make_casting(
    outline: shapely.Polygon, height: float, fillet: float, draft: float = 0
) -> Manifold:
    """Extrude a convex `outline` with a filleted top edge, and walls that taper by `draft`."""
    layers = [(0.0, 0.0)] + [
        (draft + fillet * (1 - np.cos(angle)), height - fillet * (1 - np.sin(angle)))
        for angle in np.linspace(0, np.pi / 2, 6 if fillet > 5 else 4)
    ]
    points = [
        (x, y, z)
        for inset, z in layers
        for x, y in outline.buffer(-inset, join_style="mitre").exterior.coords
    ]
    return Manifold.hull_points(np.array(points))


def make_housing(length: float, width: float, height: float, radius: float) -> Manifold:
    """Return a box with rounded corners and a rounded top edge."""
    return make_casting(make_rectangle(length, width, radius), height, 0.6 * radius)


def revolve_profile(radius_height: Sequence[Point2], segments: int = 24) -> Manifold:
    """Revolve a closed profile around Z."""
    return _make_cross_section(shapely.Polygon(radius_height)).revolve(segments)


def make_cylinder(radius: float, height: float, chamfer: float = 0, bore: float = 0) -> Manifold:
    """Return a cylinder with a `chamfer` on its top edge and a through hole of radius `bore`."""
    top = [(radius, height - chamfer), (radius - chamfer, height)]
    profile = [(bore, 0), (radius, 0), *top[: 2 if chamfer else 1], (bore, height)]
    return revolve_profile(profile, 12 if radius < 7 else 24 if radius < 25 else 48)


def make_hexagon(radius: float, height: float) -> Manifold:
    return revolve_profile([(0, 0), (radius, 0), (radius, height), (0, height)], 6)


def make_fluted_cylinder(radius: float, height: float, flutes: int, depth: float) -> Manifold:
    """Return a cylinder with axial grooves: cooling fins, knurls or splines."""
    angles = np.linspace(0, 2 * np.pi, 4 * flutes, endpoint=False)
    radii = np.tile([radius, radius, radius - depth, radius - depth], flutes)
    outline = shapely.Polygon(np.column_stack([radii * np.cos(angles), radii * np.sin(angles)]))
    return extrude_outline(outline, height)


def make_hose(route: Sequence[Point3], radius: float, corrugation: float = 0) -> Manifold:
    """Sweep a tube along the polyline `route`, with rounded corners."""
    path = np.array(route, float)
    for _ in range(6 if corrugation else 2):  # Chaikin's corner cutting
        cuts = np.stack([3 * path[:-1] + path[1:], path[:-1] + 3 * path[1:]], axis=1) / 4
        path = np.vstack([path[:1], cuts.reshape(-1, 3)[1:-1], path[-1:]])
    if corrugation:
        distance = np.append(0, np.linalg.norm(np.diff(path, axis=0), axis=1).cumsum())
        arc_lengths = np.linspace(0, distance[-1], int(distance[-1] / (2 * corrugation)))
        path = np.column_stack([np.interp(arc_lengths, distance, axis) for axis in path.T])

    sides = 12
    angles = np.linspace(0, 2 * np.pi, sides, endpoint=False)[:, None]
    tangents = np.gradient(path, axis=0)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True)
    normal = np.eye(3)[np.abs(tangents[0]).argmin()]
    rings = []
    for index, (centre, tangent) in enumerate(zip(path, tangents, strict=True)):
        # Parallel transport of the previous ring's normal prevents twisting.
        normal = normal - tangent * (normal @ tangent)
        normal /= np.linalg.norm(normal)
        radial_directions = np.cos(angles) * normal + np.sin(angles) * np.cross(tangent, normal)
        rings.append(centre + (radius - corrugation * (index % 2)) * radial_directions)

    faces = []
    last_ring_start = (len(path) - 1) * sides
    for corner in range(last_ring_start):
        next_corner = corner - corner % sides + (corner + 1) % sides
        faces += [
            (corner, next_corner, next_corner + sides),
            (corner, next_corner + sides, corner + sides),
        ]
    for corner in range(1, sides - 1):
        faces += [
            (0, corner + 1, corner),
            (last_ring_start, last_ring_start + corner, last_ring_start + corner + 1),
        ]
    return Manifold(Mesh(np.vstack(rings).astype(np.float32), np.array(faces, np.uint32)))


def _make_cross_section(outline: shapely.Geometry) -> CrossSection:
    # Manifold distinguishes holes from outlines by their winding order.
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(outline)))
    return CrossSection([shapely.get_coordinates(ring)[:-1] for ring in rings])
