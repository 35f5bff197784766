"""The pallet and its labelled objects. Every origin is the centre of the underside."""

import numpy as np
import shapely
from manifold3d import Manifold
from shapely import affinity

from cad_models.assembly import (
    Assembly,
    make_offsets,
    make_part,
    place_parts,
    repeat_circle,
    repeat_grid,
)
from cad_models.hardware import make_bolt
from cad_models.materials import ALUMINIUM, BLACK_PLASTIC, PALLET_TOP, SEAT_TAN, STEEL, WHITE
from cad_models.shapes import (
    Point2,
    extrude_outline,
    make_box,
    make_casting,
    make_cylinder,
    make_rectangle,
)

PALLET_SIZE = 200
PALLET_HEIGHT = 14
SEAT_FLOOR = 2
CUBE_SIZE = 30
DIGIT_HEIGHT = 26
DIGIT_STROKE = 4.4
DIGIT_RELIEF = 0.6


def make_pallet() -> Assembly:
    bushing_holes = Manifold()
    for x in make_offsets(2, 160):
        for y in make_offsets(2, 160):
            bushing_holes += make_cylinder(6, 30).translate((x, y, -5))
    carrier = make_box(PALLET_SIZE, PALLET_SIZE, 9, 12) - bushing_holes
    top = make_box(PALLET_SIZE - 6, PALLET_SIZE - 6, PALLET_HEIGHT - 9, 10) - bushing_holes
    bushing = make_part("pallet_bushing", make_cylinder(8.5, 12, 0.8, bore=4.5), STEEL)
    bumper = place_parts(make_part("pallet_bumper", make_cylinder(4, 5, 1.5), BLACK_PLASTIC), ry=90)
    return (
        make_part("pallet_carrier", carrier, ALUMINIUM)
        + make_part("pallet_top", top, PALLET_TOP, (0, 0, 9))
        + repeat_grid(bushing, make_offsets(2, 160), make_offsets(2, 160), [PALLET_HEIGHT - 11])
        + repeat_grid(make_bolt(4), make_offsets(3, 48), make_offsets(2, 168), [PALLET_HEIGHT - 3])
        + repeat_circle(repeat_grid(bumper, y=make_offsets(2, 120)), 2, PALLET_SIZE / 2, 4.5)
    )


def make_seat() -> Assembly:
    pocket = make_box(CUBE_SIZE + 2, CUBE_SIZE + 2, 10, 1).translate((0, 0, SEAT_FLOOR))
    return make_part("seat", make_casting(make_rectangle(42, 42, 3), 7, 0.8) - pocket, SEAT_TAN)


def make_cube() -> Manifold:
    chamfer = 0.8
    slabs = [Manifold.cube(tuple(size), True) for size in CUBE_SIZE - 2 * chamfer * (1 - np.eye(3))]
    return Manifold.batch_hull(slabs).translate((0, 0, CUBE_SIZE / 2))


def make_digit(value: int) -> Assembly:
    """Return a numeral from 1 to 4 whose top points along +Y."""
    glyph = shapely.MultiLineString(_make_strokes()[value]).buffer(DIGIT_STROKE / 2, quad_segs=4)
    left, bottom, right, top = glyph.bounds
    glyph = affinity.translate(glyph, -(left + right) / 2, -(bottom + top) / 2)
    scale = DIGIT_HEIGHT / (top - bottom)
    glyph = affinity.scale(glyph, scale, scale, origin=(0, 0)).simplify(0.01)
    return make_part(f"digit_{value}", extrude_outline(glyph, DIGIT_RELIEF), WHITE)


def _make_strokes() -> dict[int, list[list[Point2]]]:
    """Return the centre lines of each numeral, about 13 wide and 22 tall."""
    return {
        1: [[(1.5, 17.5), (7, 22), (7, 0)], [(1.5, 0), (12.5, 0)]],
        2: [[*_make_arc((6.5, 16), 6.2, 6, 165, -40), (0.3, 0), (13, 0)]],
        3: [
            [*_make_arc((6.3, 16.8), 5.8, 5.2, 155, -90), (5, 11.6)],
            _make_arc((6.3, 5.8), 6.6, 5.8, 90, -158),
        ],
        4: [[(10.8, 0), (10.8, 22), (-0.8, 6), (14.2, 6)]],
    }


def _make_arc(
    centre: Point2, radius_x: float, radius_y: float, start_deg: float, end_deg: float
) -> list[Point2]:
    angles = np.radians(np.linspace(start_deg, end_deg, 18))
    return [
        (centre[0] + radius_x * np.cos(angle), centre[1] + radius_y * np.sin(angle))
        for angle in angles
    ]
