"""Wiring and controls. Each unit stands on z = 0 and faces -Y."""

from cad_models.assembly import Assembly, make_offsets, make_part, place_parts, repeat_grid
from cad_models.hardware import make_bolt, make_mounting_plate
from cad_models.materials import (
    BLACK_PLASTIC,
    CREAM_PAINT,
    DUCT_GREY,
    GREEN,
    ORANGE,
    RED,
    SLATE_PAINT,
    STEEL,
    WHITE,
    YELLOW,
)
from cad_models.shapes import (
    make_box,
    make_cylinder,
    make_fluted_cylinder,
    make_hose,
    make_housing,
    revolve_profile,
)

DUCT_SECTION_LENGTH = 200


def make_cable_duct(sections: int) -> Assembly:
    """Return slotted trunking along X."""
    trough = make_box(DUCT_SECTION_LENGTH, 36, 36) - make_box(300, 32, 40).translate((0, 0, 2))
    for x in make_offsets(16, 12.5):
        trough -= make_box(5, 50, 40).translate((x, 0, 10))
    section = make_part("duct_trough", trough, DUCT_GREY) + make_part(
        "duct_lid", make_box(DUCT_SECTION_LENGTH - 1, 39, 5), DUCT_GREY, (0, 0, 35)
    )
    return repeat_grid(section, make_offsets(sections, DUCT_SECTION_LENGTH))


def make_terminal_strip() -> Assembly:
    """Return terminals on a DIN rail along X, whose wires end in a duct 70 mm towards +Y."""
    block = make_box(5.6, 46, 22) + make_box(5.6, 24, 33)
    wire = make_hose([(0, 20, 22), (0, 40, 26), (0, 46, 16), (0, 70, 16)], 1.2)
    screws = repeat_grid(
        make_part("terminal_screw", make_cylinder(1.9, 1), STEEL), y=make_offsets(2, 14), z=[40]
    )
    parts = make_part("din_rail", make_box(210, 35, 7), STEEL) + repeat_grid(
        make_bolt(6), make_offsets(2, 192), z=[7]
    )
    colours = 2 * (8 * [CREAM_PAINT] + 3 * [ORANGE] + [GREEN, YELLOW])
    for x, colour in zip(make_offsets(len(colours), 6.25), colours, strict=True):
        terminal = make_part("terminal", block, colour, (0, 0, 7)) + make_part(
            "wire", wire, BLACK_PLASTIC
        )
        parts += place_parts(terminal + screws, (x, 0, 0))
    return parts


def make_sensor_hub() -> Assembly:
    """Return six M12 plugs in a row along X, whose leads end in a duct 70 mm towards +Y."""
    lead = make_hose([(0, 0, 52), (0, 0, 76), (0, 34, 72), (0, 40, 22), (0, 70, 20)], 2.3)
    plug = (
        make_part("plug_ring", make_fluted_cylinder(7.5, 10, 10, 0.7), STEEL, (0, 0, 20))
        + make_part("plug_body", make_cylinder(6.5, 24, 2.5), BLACK_PLASTIC, (0, 0, 30))
        + make_part("plug_lead", lead, YELLOW)
    )
    return (
        make_part("sensor_hub", make_housing(176, 34, 20, 8), ORANGE)
        + repeat_grid(plug, make_offsets(6, 23))
        + repeat_grid(make_bolt(4), make_offsets(2, 154), z=[20])
    )


def make_operator_panel() -> Assembly:
    """Return an emergency stop and three push buttons."""
    mushroom = revolve_profile(
        [(0, 0), (9, 0), (9, 14), (19, 14), (20, 20), (16, 25), (8, 28), (0, 29)]
    )
    parts = (
        make_mounting_plate(220, 100)
        + make_part("panel_case", make_housing(178, 70, 46, 10), CREAM_PAINT, (0, 0, 8))
        + make_part("emergency_stop_collar", make_cylinder(28, 2), YELLOW, (52, 0, 54))
        + make_part("emergency_stop", mushroom, RED, (52, 0, 56))
    )
    for x, colour in [(-62, GREEN), (-29, WHITE), (4, BLACK_PLASTIC)]:
        parts += make_part("button_bezel", make_cylinder(14, 7, 1.5, bore=11), STEEL, (x, 0, 54))
        parts += make_part("button", make_cylinder(10.6, 9, 1), colour, (x, 0, 54))
    return parts


def make_signal_tower() -> Assembly:
    parts = make_part("tower_foot", make_cylinder(32, 14, 6), BLACK_PLASTIC)
    parts += make_part("tower_pole", make_cylinder(11, 500), STEEL, (0, 0, 14))
    for level, colour in enumerate([BLACK_PLASTIC, GREEN, ORANGE, RED]):
        parts += make_part("tower_tier", make_cylinder(30, 56, 2), colour, (0, 0, 514 + 56 * level))
    return parts


def make_controller_cabinet() -> Assembly:
    """Return the cabinet, with cables from its -X wall to the underside of the table."""
    louvre = make_part("cabinet_louvre", make_box(260, 8, 6), BLACK_PLASTIC)
    lamp = place_parts(make_part("button", make_cylinder(10.6, 9, 1), GREEN), rx=90)
    isolator = make_part("emergency_stop_collar", make_cylinder(28, 2), YELLOW) + make_part(
        "isolator_handle", make_housing(12, 48, 20, 4), RED, (0, 0, 2)
    )
    cable = make_hose(
        [(-235, 0, 300), (-330, 0, 300), (-380, 0, 450), (-480, 0, 440), (-500, 0, 685)], 11
    )
    return (
        make_part("cabinet_plinth", make_box(460, 380, 80), SLATE_PAINT)
        + make_part("cabinet_body", make_housing(480, 400, 820, 10), CREAM_PAINT, (0, 0, 80))
        + place_parts(
            make_part("cabinet_door", make_housing(450, 780, 16, 8), CREAM_PAINT),
            (0, -200, 490),
            rx=90,
        )
        + repeat_grid(louvre, y=[-218], z=range(160, 320, 16))
        + repeat_grid(lamp, make_offsets(5, 44), [-216], [790])
        + place_parts(isolator, (150, -216, 660), rx=90)
        + make_part("cabinet_handle", make_box(16, 24, 120, 5), BLACK_PLASTIC, (-195, -226, 440))
        + repeat_grid(make_part("cabinet_cable", cable, BLACK_PLASTIC), y=make_offsets(3, 40))
    )
