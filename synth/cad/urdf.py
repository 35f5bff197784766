"""URDF robots: links with visual meshes, and the joints between them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError, fromstring

import numpy as np

from synth.cad.conversion import (
    ModelFile,
    ModelFileIndex,
    compute_combined_digest,
    read_normalised_bytes,
)
from synth.cad.model import Joint, Mimic
from synth.core.assembly import convert_quaternion
from synth.core.colour import srgb_to_linear, to_rgb_tuple
from synth.core.frame_spec import MaterialOverride
from synth.core.geometry import Floats, make_euler_rotation, make_scaling, make_translation
from synth.utils.asset_paths import resolve_asset_path
from synth.utils.errors import SynthError

_MOVABLE_JOINT_TYPES = ("revolute", "continuous", "prismatic")
_KNOWN_ATTRIBUTES = {
    "origin": {"xyz", "rpy", "quat_xyzw"},
    "mesh": {"filename", "scale"},
    "box": {"size"},
    "sphere": {"radius"},
    "cylinder": {"radius", "length"},
    "capsule": {"radius", "length"},
    "axis": {"xyz"},
    "mimic": {"joint", "multiplier", "offset"},
    "color": {"rgba"},
    "texture": {"filename"},
}
# Elements that would change a render, at paths where URDF gives them no meaning.
_MISPLACED_PATHS = ("include", "link/origin", "link/material", "link/visual/geometry/material")
_SINGLE_PATHS = ("geometry/*", "origin", "material")  # a <visual> has at most one of each


@dataclass(frozen=True)
class Visual:
    source: ModelFile
    link: str
    link_from_file: Floats
    material_override: (
        MaterialOverride  # for the surfaces that the mesh file leaves without a colour
    )


@dataclass(frozen=True)
class Robot:
    digest: str  # of the file and its meshes
    visuals: list[Visual]
    joints: tuple[Joint, ...]
    warnings: list[str]  # about content that a render ignores


class _InvalidUrdfError(Exception):
    """The file is XML, but not a robot that can be posed."""


def _parse_numbers(element: Element | None, name: str, count: int, default: str = "") -> Floats:
    text = default if element is None else element.get(name, default)
    try:
        numbers = np.array(text.split(), dtype=float)
    except ValueError:
        numbers = np.empty(0)
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise _InvalidUrdfError(
            f'{name}="{text}" should hold {count} number(s), separated by spaces'
        )
    return numbers


def _parse_number(element: Element | None, name: str, default: str = "") -> float:
    return float(_parse_numbers(element, name, 1, default)[0])


def _require_child(element: Element, tag: str) -> Element:
    if (child := element.find(tag)) is None:
        raise _InvalidUrdfError(f"<{element.tag}> {element.get('name', '')} has no <{tag}>")
    return child


def _parse_origin(element: Element) -> Floats:
    origin = element.find("origin")
    xyz, rpy = (_parse_numbers(origin, name, 3, "0 0 0") for name in ("xyz", "rpy"))
    rotation = make_euler_rotation(rpy)
    if origin is not None and "quat_xyzw" in origin.attrib:
        if not (quaternion := _parse_numbers(origin, "quat_xyzw", 4)).any():
            raise _InvalidUrdfError(f'quat_xyzw="{origin.get("quat_xyzw")}" has a length of 0')
        if "rpy" not in origin.attrib:
            rotation = convert_quaternion(quaternion)
        elif not np.allclose(rotation, convert_quaternion(quaternion), atol=0.01):
            raise _InvalidUrdfError(
                f'an <origin> has rpy="{origin.get("rpy")}" and a different rotation, '
                f'quat_xyzw="{origin.get("quat_xyzw")}"'
            )
    return np.asarray(make_translation(xyz) @ rotation)


def _resolve_asset_path(urdf_path: Path, filename: str) -> Path:
    filename = filename.replace("\\", "/")
    if not filename.startswith("package://"):
        return resolve_asset_path(urdf_path, filename) or urdf_path.parent / filename.removeprefix(
            "file://"
        )
    package, _, relative_path = filename.removeprefix("package://").partition("/")
    # Without ROS, the package is searched for among the file's ancestors, under any name.
    directories = urdf_path.resolve().parents
    candidates = (
        directory / name / relative_path for directory in directories for name in (package, "")
    )
    match = next((path for path in candidates if path.is_file()), None)
    return (
        match
        or resolve_asset_path(urdf_path, relative_path)
        or urdf_path.parent.parent / relative_path
    )


def _parse_geometry(
    visual: Element, urdf_path: Path, file_index: ModelFileIndex
) -> tuple[ModelFile, Floats]:
    shape = _require_child(visual, "geometry/*")
    if shape.tag == "mesh":
        source = file_index.load_file(_resolve_asset_path(urdf_path, shape.get("filename", "")))
        return source, _parse_numbers(shape, "scale", 3, "1 1 1")
    if shape.tag == "box":
        return file_index.get_primitive("box"), _parse_numbers(shape, "size", 3)
    if shape.tag not in ("sphere", "cylinder", "capsule"):
        raise _InvalidUrdfError(f"<{shape.tag}> is not a mesh, box, cylinder, sphere or capsule")
    diameter = 2 * _parse_number(shape, "radius")
    if shape.tag == "capsule":  # its hemispheres allow only a uniform scale
        length_ratio = abs(_parse_number(shape, "length") / (diameter or 1))
        return file_index.get_primitive(f"capsule {length_ratio:.9g}"), np.full(3, diameter)
    height = diameter if shape.tag == "sphere" else _parse_number(shape, "length")
    return file_index.get_primitive(shape.tag), np.array([diameter, diameter, height])


def _get_texture_name(material: Element) -> str:
    texture = material.find("texture")
    return "" if texture is None else texture.get("filename", "")


def _is_definition(material: Element) -> bool:
    return material.find("color") is not None or bool(_get_texture_name(material))


class _VisualReader:
    def __init__(self, robot: Element, path: Path, file_index: ModelFileIndex) -> None:
        self._path = path
        self._file_index = file_index
        materials = [*robot.iterfind("link/visual/material"), *robot.iterfind("material")]
        self._materials = {
            material.get("name"): material for material in filter(_is_definition, materials)
        }
        self.warnings: list[str] = []

    def _find_material(self, visual: Element) -> Element | None:
        material = visual.find("material")
        if material is None or _is_definition(material):
            return material
        if (name := material.get("name")) and name not in self._materials:
            self.warnings.append(f"The material '{name}' has no <color> or <texture>.")
        return self._materials.get(name)

    def _apply_material(
        self, material: Element, source: ModelFile
    ) -> tuple[ModelFile, MaterialOverride]:
        override = MaterialOverride()
        if (colour := material.find("color")) is not None:
            *rgb, alpha = _parse_numbers(colour, "rgba", 4).clip(0, 1).tolist()
            opacity = alpha if 0 < alpha < 1 else None
            override = MaterialOverride(rgb=to_rgb_tuple(srgb_to_linear(rgb)), opacity=opacity)
        if not (texture_name := _get_texture_name(material)):
            return source, override
        texture_path = _resolve_asset_path(self._path, texture_name)
        if override.rgb and not texture_path.is_file():
            self.warnings.append(f"The texture {texture_name} is missing; its <color> is used.")
            return source, override
        return self._file_index.add_texture(source, texture_path), replace(override, rgb=None)

    def read_visual(self, link: Element, visual: Element) -> Visual | None:
        """Return None for a size of 0, which is a common way to give a link no shape."""
        source, size = _parse_geometry(visual, self._path, self._file_index)
        if not size.all():
            return None
        override = MaterialOverride()
        if (material := self._find_material(visual)) is not None:
            source, override = self._apply_material(material, source)
        return Visual(
            source, link.get("name", ""), _parse_origin(visual) @ make_scaling(size), override
        )


def _iter_ignored_content(robot: Element) -> Iterator[str]:
    """Yield a warning for each ignored element or attribute that could affect the render."""
    for joint in robot.iterfind("joint"):
        if (joint_type := joint.get("type")) not in ("fixed", *_MOVABLE_JOINT_TYPES):
            yield f"The joint '{joint.get('name')}' of type '{joint_type}' stays at its origin."
    for path in ("joint", "material", "link/visual"):
        for element in robot.iterfind(f"{path}//*"):
            known_names = _KNOWN_ATTRIBUTES.get(element.tag, element.attrib.keys())
            for name in sorted(element.attrib.keys() - known_names):
                yield f"The attribute '{name}' of <{element.tag}> is not URDF, and is ignored."
    for path in _MISPLACED_PATHS:
        if robot.find(path) is not None:
            yield f"The element robot/{path} is not URDF, and is ignored."
    for link in robot.iterfind("link"):
        for visual, path in product(link.iterfind("visual"), _SINGLE_PATHS):
            if len(visual.findall(path)) > 1:
                tag = path.removesuffix("/*")
                yield f"A <visual> of '{link.get('name')}' uses only its first {tag}."


def _get_unit_scale(joint: Element) -> float:
    """Return the factor from URDF's metres or radians to a scene's metres or degrees."""
    return 1.0 if joint.get("type") == "prismatic" else math.degrees(1)


def _parse_mimic(joint: Element, joints: dict[str, Element]) -> Mimic | None:
    """Collapse a chain of mimics into one relation to the driving joint, or return None."""
    driver = joint
    multiplier, offset = 1.0, 0.0
    visited = set()
    while (link := driver.find("mimic")) is not None:
        name = link.get("joint", "")
        is_movable = name in joints and joints[name].get("type") in _MOVABLE_JOINT_TYPES
        if name in visited or not is_movable:
            raise _InvalidUrdfError(f"joint {joint.get('name')} mimics '{name}', which cannot lead")
        visited.add(name)
        offset += multiplier * _parse_number(link, "offset", "0")
        multiplier *= _parse_number(link, "multiplier", "1")
        driver = joints[name]
    if driver is joint:
        return None
    scale = _get_unit_scale(joint)
    return Mimic(
        driver.attrib["name"], multiplier * scale / _get_unit_scale(driver), offset * scale
    )


def _parse_joint(name: str, joints: dict[str, Element]) -> Joint:
    element = joints[name]
    joint_type = element.get("type")
    limits = (-180.0, 180.0) if joint_type == "continuous" else None
    if joint_type in ("revolute", "prismatic"):
        bounds = (
            _parse_number(_require_child(element, "limit"), bound, "0")
            for bound in ("lower", "upper")
        )
        low, high = sorted(bound * _get_unit_scale(element) for bound in bounds)
        limits = low, high
    axis = _parse_numbers(element.find("axis"), "xyz", 3, "1 0 0")
    if limits and not axis.any():
        raise _InvalidUrdfError(f"joint {name} has an axis of length 0")
    return Joint(
        name=name,
        parent=_require_child(element, "parent").get("link", ""),
        child=_require_child(element, "child").get("link", ""),
        parent_from_joint=_parse_origin(element),
        axis=axis / (np.linalg.norm(axis) or 1),
        is_prismatic=joint_type == "prismatic",
        limits=limits,
        is_continuous=joint_type == "continuous",
        mimic=_parse_mimic(element, joints) if limits else None,
    )


def _parse_joint_tree(robot: Element) -> tuple[Joint, ...]:
    elements = {joint.get("name", ""): joint for joint in robot.findall("joint")}
    joints_by_parent = defaultdict(list)
    for name in elements:
        joint = _parse_joint(name, elements)
        joints_by_parent[joint.parent].append(joint)
    children = {joint.child for joints in joints_by_parent.values() for joint in joints}
    roots = {link.get("name", "") for link in robot.findall("link")} - children
    ordered = [joint for root in sorted(roots) for joint in joints_by_parent.pop(root, [])]
    for joint in ordered:
        ordered += joints_by_parent.pop(joint.child, [])
    if len(roots) != 1 or not len(ordered) == len(children) == len(robot.findall("joint")):
        raise _InvalidUrdfError("its joints do not join its links into one tree")
    return tuple(ordered)


def read_urdf(path: Path, file_index: ModelFileIndex) -> Robot:
    """Parse a URDF file, and validate and hash its meshes. Raise `SynthError` if invalid."""
    content = read_normalised_bytes(path)
    try:
        robot = fromstring(path.read_bytes())
        if b"<xacro:" in content:
            raise _InvalidUrdfError("it contains xacro macros, which `xacro` must expand first")
        namespace = robot.tag.removesuffix("robot")
        for element in robot.iter():
            element.tag = element.tag.removeprefix(namespace)
        reader = _VisualReader(robot, path, file_index)
        visuals = [
            visual
            for link in robot.iterfind("link")
            for element in link.iterfind("visual")
            if (visual := reader.read_visual(link, element))
        ]
        if not visuals:
            raise _InvalidUrdfError("no link has a <visual>")
        joints = _parse_joint_tree(robot)
    except (ParseError, _InvalidUrdfError) as error:
        raise SynthError(f"{path} is not a usable URDF: {error}. Correct the file.") from None
    digest = compute_combined_digest(
        [content, *(visual.source.digest.encode() for visual in visuals)]
    )
    return Robot(digest, visuals, joints, [*reader.warnings, *_iter_ignored_content(robot)])
