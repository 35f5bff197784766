"""URDF's primitives along Z, each 1 wide: "box", "cylinder", "sphere" and "capsule LENGTH"."""

import numpy as np

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.materials import COLOURLESS_MATERIAL, compute_box_uvs
from synth.core.assembly import Shape
from synth.core.geometry import compute_box_corners

_SEGMENT_COUNT = 64
_BOX_QUADS = ((0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3))
_QUAD_TRIANGLES = [[0, 1, 2], [0, 2, 3]]


def _revolve_profile(profile: np.typing.ArrayLike) -> Shape:
    """Revolve `(radius, z, v)` rows, from the bottom pole to the top one, about Z."""
    radii, heights, v_values = np.transpose(profile)
    rows, columns = np.divmod(np.arange(len(radii) * (_SEGMENT_COUNT + 1)), _SEGMENT_COUNT + 1)
    angles = 2 * np.pi * (columns % _SEGMENT_COUNT) / _SEGMENT_COUNT
    points = radii[rows] * np.cos(angles), radii[rows] * np.sin(angles), heights[rows]
    first_corners = np.flatnonzero((rows < len(radii) - 1) & (columns < _SEGMENT_COUNT))
    quads = first_corners[:, None] + [0, 1, _SEGMENT_COUNT + 2, _SEGMENT_COUNT + 1]
    triangles = quads[:, _QUAD_TRIANGLES].reshape(-1, 3)
    triangles = triangles[(radii[rows[triangles]] == 0).sum(axis=1) < 2]
    uvs = np.column_stack([columns / _SEGMENT_COUNT, v_values[rows]])
    return {"vertices": np.column_stack(points), "triangles": triangles, "uvs": uvs[triangles]}


def _build_capsule(length: float) -> Shape:
    """Return a capsule whose cylindrical section is `length` long. V follows arc length."""
    angles = np.linspace(0, np.pi / 2, _SEGMENT_COUNT // 4 + 1)
    v_values = angles / (np.pi + 2 * length)
    lower = np.column_stack([np.sin(angles) / 2, -(np.cos(angles) + length) / 2, v_values])
    upper = lower[::-1] * [1, -1, -1] + [0, 0, 1]
    return _revolve_profile(np.vstack([lower, upper if length else upper[1:]]))


def _build_cylinder() -> Shape:
    shape = _revolve_profile([(0, -0.5, 0), (0.5, -0.5, 0), (0.5, 0.5, 1), (0, 0.5, 1)])
    is_cap = np.ptp(shape["vertices"][shape["triangles"], 2], axis=1) == 0
    shape["uvs"][is_cap] = compute_box_uvs(shape)[is_cap]
    return shape


def _build_box() -> Shape:
    shape = {
        "vertices": compute_box_corners(np.array([[-0.5] * 3, [0.5] * 3])),
        "triangles": np.array(_BOX_QUADS)[:, _QUAD_TRIANGLES].reshape(-1, 3),
    }
    return shape | {"uvs": compute_box_uvs(shape)}


def import_model(builder: AssemblyBuilder) -> None:
    kind, _, length = builder.path.name.partition(" ")
    if kind == "box":
        shape = _build_box()
    elif kind == "cylinder":
        shape = _build_cylinder()
    else:
        shape = _build_capsule(float(length or 0))
    shape = builder.material_table.assign_material(shape, COLOURLESS_MATERIAL)
    builder.add_body(shape, kind.capitalize())
