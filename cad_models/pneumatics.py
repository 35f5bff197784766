"""The air supply. Heights are measured from the table top."""

from cad_models.assembly import Assembly, make_offsets, make_part, place_parts, repeat_grid
from cad_models.hardware import make_air_fitting, make_bolt, make_mounting_plate
from cad_models.materials import (
    ALUMINIUM,
    BLACK_PLASTIC,
    BRASS,
    CREAM_PAINT,
    HOSE_BLUE,
    STEEL,
    WHITE,
    YELLOW,
)
from cad_models.shapes import make_box, make_cylinder, make_fluted_cylinder, make_hose, make_housing


def make_valve_island() -> Assembly:
    """Return eight valves in a row along X, whose hoses end in a duct 110 mm towards +Y."""
    outlet = make_hose([(0, 22, 67), (0, 22, 98), (0, 62, 98), (0, 76, 24), (0, 110, 22)], 3)
    valve = (
        make_part("valve_body", make_housing(16, 52, 26, 2), CREAM_PAINT, (0, 10, 26))
        + make_part("valve_solenoid", make_housing(15, 24, 31, 2), BLACK_PLASTIC, (0, -28, 26))
        + make_part("valve_lamp", make_cylinder(2.5, 2), YELLOW, (0, -30, 57))
        + place_parts(make_bolt(4), (0, -2, 52))
        + place_parts(make_air_fitting(), (0, 22, 52))
        + make_part("valve_hose", outlet, HOSE_BLUE)
    )
    silencer = make_part("silencer", make_cylinder(7, 24, 3), BRASS)
    return (
        make_mounting_plate(220, 100)
        + make_part("valve_manifold", make_box(164, 82, 18, 2), ALUMINIUM, (0, 0, 8))
        + repeat_grid(valve, make_offsets(8, 18))
        + repeat_grid(place_parts(silencer, ry=90), [82], make_offsets(2, 32), [17])
        + place_parts(make_air_fitting(), (-82, 0, 17), ry=-90)
    )


def make_service_unit() -> Assembly:
    """Return two regulators with gauges; the outlet hose ends 110 mm towards +X."""
    gauge = (
        make_part("gauge_case", make_cylinder(20, 16, 1, bore=17.5), STEEL)
        + make_part("gauge_dial", make_cylinder(17.6, 12), WHITE, (0, 0, 1))
        + place_parts(
            make_part("gauge_needle", make_box(15, 1.2, 0.6), BLACK_PLASTIC, (5, 0, 13)), rz=130
        )
    )
    regulator = (
        make_part("regulator_body", make_cylinder(24, 62, 4), ALUMINIUM, (0, 0, 8))
        + make_part(
            "regulator_knob", make_fluted_cylinder(16, 30, 12, 1.5), BLACK_PLASTIC, (0, 0, 70)
        )
        + place_parts(gauge, (0, -20, 46), rx=70)
    )
    outlet = make_hose([(-75, 0, 40), (85, 0, 40), (92, 0, 17), (115, 0, 17)], 4)
    inlet = make_hose([(-66, 0, 40), (-100, 0, 40), (-110, 40, 22), (-110, 110, 22)], 4.2)
    return (
        make_mounting_plate(140, 100)
        + repeat_grid(regulator, make_offsets(2, 56))
        + place_parts(make_air_fitting(), (51, 0, 40), ry=90)
        + place_parts(make_air_fitting(), (-51, 0, 40), ry=-90)
        + make_part("supply_hose", outlet + inlet, HOSE_BLUE)
    )
