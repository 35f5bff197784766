"""Parts and placement patterns. Lengths are millimetres and angles degrees."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from manifold3d import Manifold
from numpy.typing import NDArray
from trimesh.transformations import euler_matrix

from cad_models.materials import Material
from cad_models.shapes import Point3


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    solid: Manifold
    material: Material
    assembly_from_part: NDArray[np.float64]


type Assembly = tuple[Part, ...]


def make_part(
    name: str, solid: Manifold, material: Material, position: Point3 = (0, 0, 0)
) -> Assembly:
    """Return an assembly of one part. Join assemblies with `+`."""
    return place_parts((Part(name, solid, material, np.eye(4)),), position)


def place_parts(
    parts: Assembly, position: Point3 = (0, 0, 0), *, rx: float = 0, ry: float = 0, rz: float = 0
) -> Assembly:
    """Rotate about the fixed X, Y and Z axes in that order, then translate by `position`."""
    transform = euler_matrix(*np.radians([rx, ry, rz]))  # type: ignore[no-untyped-call]
    transform[:3, 3] = position
    return tuple(
        replace(part, assembly_from_part=transform @ part.assembly_from_part) for part in parts
    )


def repeat_grid(
    parts: Assembly, x: Iterable[float] = (0,), y: Iterable[float] = (0,), z: Iterable[float] = (0,)
) -> Assembly:
    """Return a copy at every combination of the offsets."""
    return tuple(part for position in product(x, y, z) for part in place_parts(parts, position))


def repeat_circle(parts: Assembly, count: int, radius: float = 0, z: float = 0) -> Assembly:
    """Return `count` copies offset along X by `radius` and evenly rotated about the Z axis."""
    first = place_parts(parts, (radius, 0, z))
    return tuple(
        part for index in range(count) for part in place_parts(first, rz=360 * index / count)
    )


def make_offsets(count: int, pitch: float) -> list[float]:
    """Return evenly spaced offsets, centred on zero."""
    return [pitch * (index - (count - 1) / 2) for index in range(count)]
