"""Standard parts used throughout the cell. Each stands on z = 0 and points along +Z."""

from functools import cache

import shapely
from shapely import affinity

from cad_models.assembly import Assembly, make_offsets, make_part, place_parts, repeat_grid
from cad_models.materials import ALUMINIUM, BLACK_OXIDE, BLACK_PLASTIC, HOSE_BLUE, STEEL
from cad_models.shapes import (
    extrude_outline,
    make_box,
    make_circle,
    make_cylinder,
    make_hexagon,
    make_housing,
    make_rectangle,
)


@cache
def make_bolt(thread: float) -> Assembly:
    """Return the head and washer of a metric socket screw, without the hidden shank."""
    washer_height = 0.2 * thread
    socket = make_hexagon(0.45 * thread, thread).translate((0, 0, 0.4 * thread))
    head = make_cylinder(0.8 * thread, thread, 0.12 * thread) - socket
    return make_part(
        f"washer_m{thread}", make_cylinder(1.05 * thread, washer_height), STEEL
    ) + make_part(f"bolt_m{thread}", head, BLACK_OXIDE, (0, 0, washer_height))


def make_t_slot(x: float, y: float) -> shapely.Polygon:
    """Return the profile of an 8 mm slot that opens towards +Y at (x, y)."""
    half = [(4, 1), (4, -3.5), (9, -3.5), (9, -7), (4, -12)]
    return shapely.Polygon([(x + u, y + v) for u, v in half + [(-u, v) for u, v in half[::-1]]])


@cache
def make_extrusion(size: int, length: float) -> Assembly:
    """Return a square T-slot profile of the 40 mm series."""
    section = make_rectangle(size, size, 3)
    for offset in make_offsets(size // 40, 40):
        for angle in (0, 90, 180, 270):
            section -= affinity.rotate(make_t_slot(offset, size / 2), angle, origin=(0, 0))
    section -= make_circle(3.4, segments=12) if size == 40 else make_rectangle(36, 36, 6)
    return make_part(f"profile_{size}x{length:g}", extrude_outline(section, length), ALUMINIUM)


def make_beam(size: int, length: float) -> Assembly:
    """Return an extrusion along X, centred on the origin."""
    return place_parts(make_extrusion(size, length), (-length / 2, 0, 0), ry=90)


@cache
def make_end_cap(size: int) -> Assembly:
    return make_part(f"end_cap_{size}", make_housing(size, size, 4, 3), BLACK_PLASTIC)


@cache
def make_bracket() -> Assembly:
    """Return a gusset bolted into the corner between the floor z = 0 and the wall x = 0."""
    side = shapely.Polygon([(0, 0), (48, 0), (48, 7), (7, 48), (0, 48)])
    gusset = extrude_outline(side, 32).rotate((90, 0, 0)).translate((0, 16, 0))
    gusset -= make_box(60, 24, 60).translate((35, 0, 5))
    return (
        make_part("bracket", gusset, ALUMINIUM)
        + place_parts(make_bolt(8), (34, 0, 5))
        + place_parts(make_bolt(8), (5, 0, 34), ry=90)
    )


@cache
def make_air_fitting() -> Assembly:
    """Return a push-in fitting, 16 mm tall."""
    return (
        make_part("fitting_nut", make_hexagon(6, 5), STEEL)
        + make_part("fitting_body", make_cylinder(4.8, 9), BLACK_PLASTIC, (0, 0, 5))
        + make_part("fitting_collar", make_cylinder(5.4, 2), HOSE_BLUE, (0, 0, 14))
    )


@cache
def make_mounting_plate(length: float, width: float) -> Assembly:
    """Return an 8 mm plate bolted down at its corners."""
    return make_part("mounting_plate", make_box(length, width, 8, 5), BLACK_OXIDE) + repeat_grid(
        make_bolt(6), make_offsets(2, length - 20), make_offsets(2, width - 20), [8]
    )
