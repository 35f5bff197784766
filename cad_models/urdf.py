"""The kinematic chain of the SRX-611, written as URDF."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from xml.etree import ElementTree

from cad_models import arm
from cad_models.layout import LOWEST_FINGERTIP_Z, ROBOT_Z
from cad_models.shapes import Point3

ROBOT_NAME = "srx611"
Z_STROKE = 150
FINGER_STROKE = 5
# Closed, the fingers are 2 mm narrower than a cube.
CLOSED_FINGER_Y = 14


@dataclass(frozen=True)
class Joint:
    """A joint, with `limits` and `speed` in degrees if revolute, or millimetres if prismatic."""

    name: str
    kind: str
    parent: str
    child: str
    origin_mm: Point3
    axis: Point3
    limits: tuple[float, float]
    speed: float
    mimics: str | None = None


def make_joints() -> list[Joint]:
    raised_quill_z = LOWEST_FINGERTIP_Z + arm.FINGER_LENGTH + arm.GRIPPER_LENGTH + Z_STROKE
    outer_arm_z = ROBOT_Z + arm.BASE_HEIGHT + arm.INNER_ARM_HEIGHT
    shoulder = (0, 0, arm.BASE_HEIGHT)
    elbow = (arm.INNER_ARM_LENGTH, 0, arm.INNER_ARM_HEIGHT)
    wrist = (arm.OUTER_ARM_LENGTH, 0, raised_quill_z - outer_arm_z)
    up, down = (0, 0, 1), (0, 0, -1)
    return [
        Joint("axis_1", "revolute", "base", "inner_arm", shoulder, up, (-110, 110), 360),
        Joint("axis_2", "revolute", "inner_arm", "outer_arm", elbow, up, (-150, 150), 600),
        Joint("axis_z", "prismatic", "outer_arm", "quill", wrist, down, (0, Z_STROKE), 770),
        Joint("axis_r", "revolute", "quill", "gripper", (0, 0, 0), up, (-360, 360), 1150),
        _make_finger_joint("left", 1),
        _make_finger_joint("right", -1, mimics="finger_left"),
    ]


def encode_urdf(link_names: Iterable[str]) -> bytes:
    add_element = ElementTree.SubElement
    robot = ElementTree.Element("robot", name=ROBOT_NAME)
    for name in link_names:
        geometry = add_element(
            add_element(add_element(robot, "link", name=name), "visual"), "geometry"
        )
        add_element(geometry, "mesh", filename=f"{ROBOT_NAME}/{name}.glb")
    for joint in make_joints():
        to_si = math.pi / 180 if joint.kind == "revolute" else 0.001
        lower, upper, speed = (
            _format_numbers([value], to_si) for value in (*joint.limits, joint.speed)
        )
        element = add_element(robot, "joint", name=joint.name, type=joint.kind)
        add_element(element, "parent", link=joint.parent)
        add_element(element, "child", link=joint.child)
        add_element(element, "origin", xyz=_format_numbers(joint.origin_mm, 0.001), rpy="0 0 0")
        add_element(element, "axis", xyz=_format_numbers(joint.axis))
        # URDF requires an effort; the paper gives none.
        add_element(element, "limit", lower=lower, upper=upper, velocity=speed, effort="100")
        if joint.mimics:
            add_element(element, "mimic", joint=joint.mimics, multiplier="1", offset="0")
    ElementTree.indent(robot)
    return f'<?xml version="1.0"?>\n{ElementTree.tostring(robot, "unicode")}\n'.encode()


def _make_finger_joint(side: str, sign: int, mimics: str | None = None) -> Joint:
    return Joint(
        name=f"finger_{side}",
        kind="prismatic",
        parent="gripper",
        child=f"{side}_finger",
        origin_mm=(0, sign * CLOSED_FINGER_Y, -arm.GRIPPER_LENGTH),
        axis=(0, sign, 0),
        limits=(0, FINGER_STROKE),
        speed=100,
        mimics=mimics,
    )


def _format_numbers(values: Iterable[float], scale: float = 1) -> str:
    return " ".join(f"{value * scale:.9g}" for value in values)
