"""The T-slot table, its guard frame and the robot's pedestal."""

import shapely

from cad_models.assembly import (
    Assembly,
    make_offsets,
    make_part,
    place_parts,
    repeat_circle,
    repeat_grid,
)
from cad_models.hardware import (
    make_beam,
    make_bolt,
    make_bracket,
    make_end_cap,
    make_extrusion,
    make_t_slot,
)
from cad_models.layout import ROBOT_Y, ROBOT_Z, TABLE_TOP_Z
from cad_models.materials import ALUMINIUM, BLACK_PLASTIC, SLATE_PAINT, STEEL
from cad_models.shapes import (
    extrude_outline,
    make_box,
    make_cylinder,
    make_hexagon,
    revolve_profile,
)

TABLE_SIZE = 1680
TABLE_CENTRE_Y = 330
PLANK_WIDTH = 120
PLANK_THICKNESS = 20
GUARD_HEIGHT = 1200


def make_frame() -> Assembly:
    table = (
        repeat_circle(_make_table_side(), 4)
        + _make_table_top()
        + repeat_circle(_make_guard_side(), 4, z=TABLE_TOP_Z)
    )
    return place_parts(table, (0, TABLE_CENTRE_Y, 0)) + place_parts(
        _make_pedestal(), (0, ROBOT_Y, TABLE_TOP_Z)
    )


def _make_levelling_foot() -> Assembly:
    pad = revolve_profile([(0, 0), (48, 0), (48, 7), (16, 22), (0, 22)])
    return (
        make_part("foot_pad", pad, BLACK_PLASTIC)
        + make_part("foot_spindle", make_cylinder(8, 52), STEEL, (0, 0, 20))
        + repeat_grid(make_part("foot_nut", make_hexagon(14, 10), STEEL), z=[22, 60])
        + place_parts(make_end_cap(80), (0, 0, 74), rx=180)
    )


def _make_table_side() -> Assembly:
    """Return a quarter of the stand: a corner leg, a middle leg and their beams."""
    pitch = TABLE_SIZE / 2 - 40
    top = TABLE_TOP_Z - PLANK_THICKNESS
    leg = _make_levelling_foot() + place_parts(make_extrusion(80, top - 74), (0, 0, 74))
    gussets = place_parts(make_bracket(), (40 - pitch / 2, 0, 220)) + place_parts(
        make_bracket(), (40 - pitch / 2, 0, top - 80), rx=180
    )
    bay = repeat_grid(make_beam(80, pitch - 80), z=[180, top - 40]) + repeat_circle(
        repeat_grid(gussets, y=[-20, 20]), 2
    )
    return repeat_grid(leg, [-pitch, 0], [-pitch]) + repeat_grid(
        bay, make_offsets(2, pitch), [-pitch]
    )


def _make_table_top() -> Assembly:
    section = shapely.box(0.4 - PLANK_WIDTH / 2, -PLANK_THICKNESS, PLANK_WIDTH / 2 - 0.4, 0)
    for offset in make_offsets(2, 60):
        section -= make_t_slot(offset, 0)
    plank = make_part(
        "table_plank", extrude_outline(section, TABLE_SIZE), ALUMINIUM, (0, 0, -TABLE_SIZE / 2)
    )
    rows = make_offsets(TABLE_SIZE // PLANK_WIDTH, PLANK_WIDTH)
    return repeat_grid(place_parts(plank, rx=90, rz=90), y=rows, z=[TABLE_TOP_Z]) + repeat_grid(
        make_bolt(8), make_offsets(2, TABLE_SIZE - 100), rows[1:-1], [TABLE_TOP_Z]
    )


def _make_guard_side() -> Assembly:
    """Return a post and two rails, at heights that do not occlude the pallet."""
    half = TABLE_SIZE / 2 - 20
    post = make_extrusion(40, GUARD_HEIGHT) + place_parts(make_end_cap(40), (0, 0, GUARD_HEIGHT))
    rail = make_beam(40, 2 * half - 40) + repeat_circle(
        place_parts(make_bracket(), (20 - half, 0, -20), rx=180), 2
    )
    feet = repeat_circle(place_parts(make_bracket(), (20 - half, 0, 0)), 2)
    return place_parts(post, (-half, -half, 0)) + place_parts(
        repeat_grid(rail, z=[170, GUARD_HEIGHT - 20]) + feet, (0, -half, 0)
    )


def _make_pedestal() -> Assembly:
    height = ROBOT_Z - TABLE_TOP_Z
    column = make_extrusion(80, height - 32)
    return (
        make_part("pedestal_foot", make_box(300, 300, 16, 16), SLATE_PAINT)
        + repeat_circle(repeat_grid(make_bolt(8), y=make_offsets(4, 66)), 4, 134, 16)
        + repeat_grid(column, make_offsets(2, 130), make_offsets(2, 130), [16])
        + make_part("pedestal_top", make_box(236, 236, 16, 10), SLATE_PAINT, (0, 0, height - 16))
    )
