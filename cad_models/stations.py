"""Workstations beside the robot. Their parts are round, so that none resembles a cube or a seat."""

from cad_models.assembly import (
    Assembly,
    make_offsets,
    make_part,
    place_parts,
    repeat_circle,
    repeat_grid,
)
from cad_models.hardware import make_bolt, make_mounting_plate
from cad_models.materials import ALUMINIUM, BLACK_OXIDE, BLACK_PLASTIC, BRASS, SLATE_PAINT, STEEL
from cad_models.shapes import make_box, make_cylinder, make_fluted_cylinder, make_housing


def make_indexing_table() -> Assembly:
    """Return a rotary table that carries a ring of bushings."""
    return (
        make_part("indexer_foot", make_cylinder(92, 10, 2), BLACK_OXIDE)
        + repeat_circle(make_bolt(8), 8, 79, 10)
        + make_part("indexer_drive", make_fluted_cylinder(62, 60, 24, 5), SLATE_PAINT, (0, 0, 10))
        + make_part("indexer_dial", make_cylinder(105, 12, 2, bore=16), ALUMINIUM, (0, 0, 70))
        + repeat_circle(make_bolt(6), 6, 30, 82)
        + repeat_circle(_make_bushing_on_pin(), 16, 84, 82)
    )


def make_bushing_magazine() -> Assembly:
    return make_mounting_plate(220, 100) + repeat_grid(
        _make_bushing_on_pin(), make_offsets(6, 28), make_offsets(3, 28), [8]
    )


def make_linear_slide() -> Assembly:
    """Return a screw-driven slide along X, with its drag chain at -Y."""
    along_x = (
        repeat_grid(make_part("slide_rod", make_cylinder(6, 250), STEEL), y=make_offsets(2, 48))
        + make_part("slide_screw", make_cylinder(5, 250), BRASS)
        + make_part("slide_motor", make_fluted_cylinder(22, 60, 8, 3), BLACK_PLASTIC, (0, 0, 262))
    )
    link = make_part("chain_link", make_box(15, 26, 14, 2) - make_box(7, 20, 20), BLACK_PLASTIC)
    return (
        make_mounting_plate(320, 100)
        + repeat_grid(
            make_part("slide_end", make_housing(12, 76, 44, 3), ALUMINIUM),
            make_offsets(2, 262),
            z=[8],
        )
        + place_parts(along_x, (-125, 0, 32), ry=90)
        + make_part("slide_carriage", make_housing(44, 92, 34, 4), ALUMINIUM, (-40, 0, 16))
        + repeat_grid(make_bolt(6), [-52, -28], make_offsets(3, 32), [50])
        + repeat_grid(link, make_offsets(18, 15.5), [-70])
    )


def _make_bushing_on_pin() -> Assembly:
    return make_part("bushing", make_cylinder(9, 16, 1, bore=5), BRASS) + make_part(
        "bushing_pin", make_cylinder(4, 24, 2), STEEL
    )
