"""The links of the SRX-611, each in the frame of its joint. `urdf` defines the joints."""

import shapely

from cad_models.assembly import (
    Assembly,
    make_offsets,
    make_part,
    place_parts,
    repeat_circle,
    repeat_grid,
)
from cad_models.hardware import make_air_fitting, make_bolt
from cad_models.materials import (
    ALUMINIUM,
    BLACK_OXIDE,
    BLACK_PLASTIC,
    CREAM_PAINT,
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
    make_casting,
    make_circle,
    make_cylinder,
    make_fluted_cylinder,
    make_hose,
    make_housing,
)

INNER_ARM_LENGTH = 350
OUTER_ARM_LENGTH = 250
BASE_HEIGHT = 280
INNER_ARM_HEIGHT = 76
GRIPPER_LENGTH = 70
FINGER_LENGTH = 44


def make_links() -> dict[str, Assembly]:
    return {
        "base": _make_base(),
        "inner_arm": _make_inner_arm(),
        "outer_arm": _make_outer_arm(),
        "quill": _make_quill(),
        "gripper": _make_gripper(),
        "left_finger": _make_finger(),
        "right_finger": place_parts(_make_finger(), rz=180),
    }


def _make_base() -> Assembly:
    column = shapely.union(make_circle(82, segments=48), shapely.box(-108, -48, 0, 48)).convex_hull
    column = column.buffer(-20).buffer(20, quad_segs=6).simplify(0.05)
    panel = make_part("connector_panel", make_housing(170, 60, 8, 5), SLATE_PAINT) + repeat_grid(
        make_bolt(4), make_offsets(4, 50), make_offsets(2, 48), [8]
    )
    connector = make_part("connector", make_fluted_cylinder(12, 22, 12, 1), STEEL)
    return (
        make_part("base_flange", make_housing(216, 216, 20, 14), CREAM_PAINT)
        + repeat_grid(make_bolt(12), make_offsets(2, 172), make_offsets(2, 172), [20])
        + make_part("base_column", make_casting(column, 226, 12, draft=4), CREAM_PAINT, (0, 0, 20))
        + make_part("base_band", extrude_outline(column.buffer(1), 23), SLATE_PAINT, (0, 0, 19))
        + make_part("axis_1_gear", make_cylinder(72, 12, 2), ALUMINIUM, (0, 0, 246))
        + repeat_circle(make_bolt(4), 16, 65, 258)
        + make_part("axis_1_hub", make_cylinder(58, BASE_HEIGHT - 258), BLACK_OXIDE, (0, 0, 258))
        + place_parts(panel, (-103, 0, 132), ry=-90)
        + repeat_grid(place_parts(connector, ry=-90), [-110], make_offsets(2, 28), [70])
    )


def _make_inner_arm() -> Assembly:
    length = INNER_ARM_LENGTH
    outline = make_belt_outline(72, 56, length)
    lower_half = make_casting(outline, 24, 12).mirror((0, 0, 1)).translate((0, 0, 24))
    body = (lower_half + make_casting(outline, 44, 14).translate((0, 0, 24))).hull()
    warning = extrude_outline(make_circle(18, segments=4) & shapely.box(0, -20, 20, 20), 0.5)
    # Both ends lie on joint axes, so a rigid conduit stays attached in every pose.
    route = [(0, 0, 140), (0, 0, 330), (90, 0, 440), (270, 0, 440), (length, 0, 370)]
    conduit = make_hose([*route, (length, 0, 290)], 14, corrugation=2.2)
    return (
        make_part("inner_arm_casting", body, CREAM_PAINT)
        + make_part(
            "inner_arm_cover",
            make_casting(make_belt_outline(34, 30, 140), 3, 2),
            SLATE_PAINT,
            (112, 0, 68),
        )
        + repeat_grid(make_bolt(4), [112, 182, 252], make_offsets(2, 44), [71])
        + make_part("warning_label", warning, YELLOW, (172, 0, 71))
        + make_part("axis_1_cap", make_cylinder(54, 8, 2), ALUMINIUM, (0, 0, 68))
        + repeat_circle(make_bolt(6), 10, 44, 76)
        + make_part(
            "conduit_turret",
            make_casting(make_circle(32), 52, 10, draft=4),
            SLATE_PAINT,
            (0, 0, 76),
        )
        + make_part(
            "conduit_gland", make_fluted_cylinder(19, 20, 12, 1.5), BLACK_PLASTIC, (0, 0, 128)
        )
        + make_part("conduit", conduit, BLACK_PLASTIC)
        + make_part(
            "axis_2_hub", make_cylinder(42, INNER_ARM_HEIGHT - 68), BLACK_OXIDE, (length, 0, 68)
        )
        + place_parts(
            make_part("axis_2_cap", make_cylinder(40, 6, 2), ALUMINIUM)
            + repeat_circle(make_bolt(4), 8, 31, 6),
            (length, 0, 0),
            rx=180,
        )
    )


def _make_outer_arm() -> Assembly:
    length = OUTER_ARM_LENGTH
    outline = make_belt_outline(60, 44, length)
    motor_hood = make_casting(make_belt_outline(56, 50, 95), 124, 22, draft=5)
    cover = (motor_hood + make_casting(make_belt_outline(56, 42, length), 62, 12, draft=2)).hull()
    motor = (
        make_part("axis_2_motor", make_fluted_cylinder(36, 30, 20, 3), BLACK_OXIDE)
        + make_part("axis_2_encoder", make_cylinder(33, 14, 4), SLATE_PAINT, (0, 0, 30))
        + make_part(
            "conduit_gland", make_fluted_cylinder(19, 20, 12, 1.5), BLACK_PLASTIC, (0, 0, 44)
        )
    )
    bearing = make_part("quill_bearing", make_cylinder(32, 8, 2), ALUMINIUM) + repeat_circle(
        make_bolt(4), 6, 24, 8
    )
    vent = make_part("vent", make_box(70, 3, 4, 1), BLACK_PLASTIC)
    vents = place_parts(vent, (48, 49.6, 0), rz=-3.3) + place_parts(vent, (48, -49.6, 0), rz=3.3)
    return (
        make_part("outer_arm_casting", make_casting(outline, 36, 3), CREAM_PAINT)
        + make_part(
            "outer_arm_stripe", extrude_outline(outline.buffer(-2), 6), SLATE_PAINT, (0, 0, 36)
        )
        + make_part("outer_arm_cover", cover, CREAM_PAINT, (0, 0, 42))
        + repeat_grid(vents, z=range(100, 140, 9))
        + place_parts(motor, (0, 0, 165))
        + make_part("brake_lamp", make_cylinder(9, 12, 3), ORANGE, (85, 0, 165))
        + make_part("quill_tower", make_cylinder(30, 44, 2), SLATE_PAINT, (length, 0, 88))
        + place_parts(bearing, (length, 0, 132))
        + place_parts(bearing, (length, 0, 0), rx=180)
    )


def _make_quill() -> Assembly:
    """Return the ball spline, with its lower end at the origin."""
    collar = make_part("stop_collar", make_cylinder(17, 12, 1), BLACK_OXIDE)
    return (
        make_part("spline_shaft", make_fluted_cylinder(10, 384, 6, 1.2), STEEL)
        + repeat_grid(collar, z=[1, 364])
        + place_parts(make_air_fitting(), (0, 0, 384))
    )


def _make_gripper() -> Assembly:
    """Return the gripper below the origin. It is modelled upright, then rotated."""
    air = make_hose([(29, 0, 44), (40, 0, 44), (40, 0, 16), (18, 0, 14)], 2)
    supply = place_parts(make_air_fitting(), (14, 0, 44), ry=90) + make_part(
        "gripper_hose", air, HOSE_BLUE
    )
    screws = repeat_grid(place_parts(make_bolt(4), ry=-90), [-14], make_offsets(2, 36), [32, 52])
    upright = (
        make_part("tool_flange", make_cylinder(27, 8, 1), ALUMINIUM)
        + repeat_circle(make_bolt(4), 6, 21.5, 8)
        + make_part("tool_adapter", make_cylinder(16, 14), BLACK_OXIDE, (0, 0, 8))
        + make_part("gripper_body", make_housing(28, 56, 40, 4), BLACK_OXIDE, (0, 0, 22))
        + make_part("gripper_rail", make_box(16, 66, GRIPPER_LENGTH - 62, 1), STEEL, (0, 0, 62))
        + repeat_grid(supply, y=make_offsets(2, 22))
        + screws
    )
    return place_parts(upright, rx=180)


def _make_finger() -> Assembly:
    """Return a finger below the origin, with its contact face at y = 0, opening towards +Y."""
    side = shapely.Polygon(
        [(0, -FINGER_LENGTH), (3, -FINGER_LENGTH), (8, -18), (8, -8), (14, -8), (14, 0), (0, 0)]
    )
    jaw = extrude_outline(side, 14).rotate((90, 0, 90)).translate((-7, 0, 0))
    return make_part("finger", jaw, ALUMINIUM) + place_parts(make_bolt(4), (0, 8, -13.5), rx=-90)
