"""A rectangular circuit of four twin-belt members. Heights are measured from the table top."""

from cad_models.assembly import (
    Assembly,
    make_offsets,
    make_part,
    place_parts,
    repeat_circle,
    repeat_grid,
)
from cad_models.hardware import make_air_fitting, make_beam, make_bolt, make_bracket, make_end_cap
from cad_models.layout import BELT_TOP_Z, ROBOT_Y, TABLE_TOP_Z
from cad_models.materials import (
    ALUMINIUM,
    BLACK_OXIDE,
    BLACK_PLASTIC,
    BRASS,
    GREEN,
    HOSE_BLUE,
    ORANGE,
    SLATE_PAINT,
    STEEL,
    YELLOW,
)
from cad_models.shapes import (
    extrude_outline,
    make_belt_outline,
    make_box,
    make_cylinder,
    make_fluted_cylinder,
    make_hexagon,
    make_hose,
    make_housing,
)

BELT_Z = BELT_TOP_Z - TABLE_TOP_Z
AXLE_Z = BELT_Z - 26
CROSS_MEMBER_X = 560


def make_conveyor() -> Assembly:
    long_member = (
        _make_member(1320, guide_length=860, trestles=6, stopper_x=320)
        + repeat_grid(_make_corner_rollers(), make_offsets(2, 2 * CROSS_MEMBER_X))
        + _make_locating_unit()
    )
    cross_member = _make_member(600, guide_length=540, trestles=3, stopper_x=80)
    half = place_parts(long_member, (0, -ROBOT_Y, 0)) + place_parts(
        cross_member, (CROSS_MEMBER_X, 0, 0), rz=90
    )
    return place_parts(repeat_circle(half, 2), (0, ROBOT_Y, TABLE_TOP_Z))


def _make_member(length: float, guide_length: float, trestles: int, stopper_x: float) -> Assembly:
    """Return a member along X with `length` between its axles, and its outer side at -Y."""
    axle = place_parts(make_part("axle", make_cylinder(8, 224), STEEL), (0, 112, AXLE_Z), rx=90)
    return (
        repeat_circle(_make_track(length, guide_length), 2)
        + repeat_grid(axle, make_offsets(2, length))
        + repeat_grid(_make_trestle(), make_offsets(trestles, 160))
        + place_parts(_make_gear_motor(), (-length / 2, -115, AXLE_Z))
        + place_parts(_make_stopper(), (stopper_x, 0, 0))
    )


def _make_track(length: float, guide_length: float) -> Assembly:
    """Return one belt with its rail, pulleys and side guide, on the -Y side."""
    loop = extrude_outline(
        make_belt_outline(26, 26, length) - make_belt_outline(23, 23, length), 22
    )
    pulley = make_part("pulley", make_cylinder(22.8, 26, 1), ALUMINIUM)
    bearing = (
        make_part("bearing_plate", make_box(76, 38, 6, 6), BLACK_OXIDE, (-16, 0, 0))
        + make_part("bearing", make_cylinder(13, 5, 1, bore=6), STEEL, (0, 0, 6))
        + repeat_grid(make_bolt(6), [-44, -26], z=[6])
    )
    screws = make_offsets(int(guide_length // 60), 60)
    return (
        place_parts(make_beam(40, length - 50), (0, -90, AXLE_Z))
        + make_part(
            "wear_strip", make_box(length - 50, 27, 2.9), BLACK_PLASTIC, (0, -85, AXLE_Z + 20)
        )
        + place_parts(make_part("belt", loop, GREEN), (-length / 2, -74, AXLE_Z), rx=90)
        + repeat_grid(place_parts(pulley, rx=90), make_offsets(2, length), [-72], [AXLE_Z])
        + place_parts(bearing, (length / 2, -110, AXLE_Z), rx=90)
        + place_parts(bearing, (-length / 2, -110, AXLE_Z), rx=90, ry=180)
        + make_part(
            "side_guide", make_box(guide_length, 10, 10, 3), STEEL, (0, -106.5, AXLE_Z + 20)
        )
        + repeat_grid(make_bolt(4), screws, [-106.5], [AXLE_Z + 30])
    )


def _make_trestle() -> Assembly:
    end = place_parts(make_bracket(), (110, 0, 40)) + place_parts(
        make_end_cap(40), (165, 0, 20), ry=90
    )
    return place_parts(place_parts(make_beam(40, 330), (0, 0, 20)) + repeat_circle(end, 2), rz=90)


def _make_gear_motor() -> Assembly:
    """Return a worm gear on the axle at the origin, with its motor along +X beside the rail."""
    cowl = make_cylinder(41, 36, 7)
    for radius in (10, 18, 26):
        cowl -= make_cylinder(radius + 4, 9, bore=radius).translate((0, 0, 31))
    motor = (
        make_part("motor_flange", make_cylinder(42, 10, 1), ALUMINIUM)
        + make_part("motor_stator", make_fluted_cylinder(40, 104, 24, 5), SLATE_PAINT, (0, 0, 10))
        + make_part("motor_cowl", cowl, BLACK_PLASTIC, (0, 0, 114))
    )
    terminal_box = make_part(
        "motor_terminal_box", make_housing(72, 44, 22, 6), SLATE_PAINT
    ) + repeat_grid(make_bolt(4), make_offsets(2, 54), make_offsets(2, 26), [22])
    cover = make_part("gear_cover", make_cylinder(30, 6, 2), STEEL) + repeat_circle(
        make_bolt(4), 6, 22, 6
    )
    gearbox = make_part("gearbox", make_housing(84, 88, 132, 12), ALUMINIUM) + place_parts(
        cover, (0, 0, 132)
    )
    cable = make_hose([(120, -92, 46), (160, -92, 46), (200, -110, 40), (215, -120, -74)], 4)
    return (
        place_parts(gearbox, rx=90)
        + place_parts(motor, (42, -92, 0), ry=90)
        + place_parts(terminal_box, (96, -92, 35))
        + make_part("motor_cable", cable, ORANGE)
    )


def _make_stopper() -> Assembly:
    """Return a lowered pneumatic stop between the belts, and its inductive sensor."""
    sensor = (
        make_part("sensor_barrel", make_cylinder(6, 46), BRASS, (0, 0, 44))
        + repeat_grid(make_part("sensor_nut", make_hexagon(9.5, 4), STEEL), z=[62, 72])
        + make_part("sensor_face", make_cylinder(5.5, 6, 0.8), ORANGE, (0, 0, 90))
    )
    lead = make_hose([(0, 44, 44), (0, 44, 12), (-12, 90, 3), (-14, 190, 3)], 2.5)
    air = make_hose([(0, -29, 48), (0, -52, 48), (12, -50, 4), (10, 60, 4), (8, 190, 4)], 3)
    return (
        make_part("stopper_bridge", make_box(36, 140, 6), BLACK_OXIDE, (0, 0, 66))
        + repeat_grid(make_bolt(4), make_offsets(2, 22), make_offsets(2, 122), [72])
        + make_part("stopper_cylinder", make_cylinder(15, 50, 2), ALUMINIUM, (0, 0, 34))
        + make_part("stopper_pawl", make_cylinder(7, 13, 2), YELLOW, (0, 0, 84))
        + place_parts(make_air_fitting(), (0, -14, 48), rx=90)
        + place_parts(sensor, (0, 44, 0))
        + make_part("sensor_lead", lead, BLACK_PLASTIC)
        + make_part("stopper_hose", air, HOSE_BLUE)
    )


def _make_corner_rollers() -> Assembly:
    """Return the rollers that transfer the pallet to the cross member."""
    roller = place_parts(
        make_part("transfer_roller", make_cylinder(9, 120), STEEL), (-60, 0, AXLE_Z + 12), ry=90
    )
    cheek = make_part("transfer_cheek", make_box(8, 140, AXLE_Z + 22, 2), BLACK_OXIDE)
    return repeat_grid(roller, y=make_offsets(5, 26)) + repeat_grid(cheek, make_offsets(2, 128))


def _make_locating_unit() -> Assembly:
    """Return the lowered lift under the work position."""
    guide = make_part("lift_guide", make_cylinder(6, 72), STEEL) + make_part(
        "lift_pin", make_cylinder(4, 14, 2), BRASS, (0, 0, 82)
    )
    return (
        make_part("lift_cylinder", make_fluted_cylinder(34, 72, 8, 4), ALUMINIUM)
        + make_part("lift_plate", make_cylinder(62, 10, 1.5, bore=14), SLATE_PAINT, (0, 0, 72))
        + repeat_circle(guide, 2, 50)
        + repeat_circle(make_bolt(6), 6, 28, 82)
    )
