"""Implements `synth.inspect`, and infers a model's unit and up axis."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from synth.cad.conversion import ModelFileIndex, run_conversions
from synth.cad.formats import FileProbe, get_model_format
from synth.cad.library import ModelLoader
from synth.cad.model import Model, strip_copy_suffix
from synth.core.assembly import compute_area_vectors, compute_norms
from synth.core.colour import linear_to_srgb
from synth.core.geometry import (
    METRES_PER_UNIT,
    Floats,
    Ints,
    compute_bounds,
    format_unit,
    normalise_unit,
    transform_points,
)
from synth.core.mesh import DEFAULT_RGB
from synth.utils.errors import SynthError, suggest_choice

_MIN_PART_SIZE_MM = 5
_MIN_PART_SIZE_IN = 1
_Y_UP_EXPORTERS = (
    rb"solidworks|swstep|inventor|creo|pro/engineer|maya|blender|sketchup|milkshape|3ds max"
)
_Z_UP_EXPORTERS = (
    rb"rhino|freecad|meshlab|onshape|fusion|max2obj|trimesh|openscad|catia|autodesk atf"
)
_MAX_COLOUR_COUNT = 32
_PLAUSIBLE_SIZE_RANGE_M = (0.001, 50)
_HIGH_TRIANGLE_COUNT = 2_000_000
_SHAPE_TOLERANCE = 0.04
_SIZE_TOLERANCE = 0.02


@dataclass(frozen=True)
class NamedPart:
    """All parts or subassemblies that share a name."""

    name: str
    copies: int
    triangles: int  # summed over the copies
    depth: int  # the number of subassemblies that contain the first copy


@dataclass(frozen=True)
class Inspection:
    """A model as a scene shows it: in metres, and with Z up if the file declares its up axis."""

    model: str
    units: str
    units_from: str  # "file", "option" or "guess"
    up: str
    up_from: str  # "file" or "guess"
    extents_m: tuple[float, float, float]
    area_m2: float
    triangles: int
    part_count: int  # the number of bodies, including every copy
    parts: list[NamedPart]
    colours: list[str]  # sRGB such as "#cad1ee", in order of decreasing area
    colourless: bool  # it has no colour, or only its exporter's default
    textures: list[str]
    missing_textures: list[str]
    joints: list[str]
    problems: list[str]


def _infer_units(path: Path, longest_side: float) -> str:
    """Return the unit in which `longest_side` is most plausible for a part or a machine."""
    if longest_side >= _MIN_PART_SIZE_MM:
        return "mm"
    is_inches = longest_side >= _MIN_PART_SIZE_IN and get_model_format(path).may_use_inches
    return "in" if is_inches else "m"


def _infer_up_axis(path: Path) -> str:
    """Return the up axis of the exporter that the header names, or else of the file's format."""
    model_format = get_model_format(path)
    if model_format.infers_up_from_exporter:
        header = FileProbe.from_path(path).head[:2000].lower()
        for axis, exporters in (("y", _Y_UP_EXPORTERS), ("z", _Z_UP_EXPORTERS)):
            if re.search(exporters, header):
                return axis
    return model_format.default_up


def format_extents(extents_m: Sequence[float]) -> str:
    """Return text such as "16 x 16 x 2 mm"."""
    scale, unit = (1000, "mm") if max(extents_m) < 2 else (1, "m")
    return " x ".join(f"{round(side * scale, 4):.4g}" for side in extents_m) + f" {unit}"


def validate_units(units: str | None) -> str | None:
    """Return the symbol of `units`. Raise `SynthError` if it is unknown."""
    if units is not None and normalise_unit(units) not in METRES_PER_UNIT:
        raise SynthError(f"--units {units}: no such unit. {suggest_choice(units, METRES_PER_UNIT)}")
    return units and normalise_unit(units)


def _list_named_parts(loader: ModelLoader) -> list[NamedPart]:
    """Return a robot's links, or an assembly's named nodes in depth-first order."""
    triangle_counts = Counter[str]()
    if loader.is_robot:
        for visual in loader.visuals:
            triangle_counts[visual.link] += visual.source.assembly.metadata.triangles
        return [NamedPart(name, 1, count, 0) for name, count in triangle_counts.items()]
    [assembly] = loader.assemblies
    metadata, instances = assembly.metadata, assembly.instances
    instance_counts = np.diff(assembly.read_array("triangle_starts"))[instances.shapes]
    subtree_counts = np.bincount(instances.nodes, instance_counts, len(metadata.names)).astype(int)
    children = defaultdict(list)  # the roots have parent -1
    for node, parent in reversed(list(enumerate(metadata.parents))):
        children[parent].append(node)
        if parent >= 0:
            subtree_counts[parent] += subtree_counts[node]
    copy_counts = Counter[str]()
    depths: dict[str, int] = {}
    stack = [(node, 0) for node in children[-1]]
    while stack:
        node, depth = stack.pop()
        if (name := strip_copy_suffix(metadata.names[node])) and subtree_counts[node]:
            depths.setdefault(name, depth)
            copy_counts[name] += 1
            triangle_counts[name] += int(subtree_counts[node])
        stack += [(child, depth + 1 if name else depth) for child in children[node]]
    return [
        NamedPart(name, copy_counts[name], triangle_counts[name], depth)
        for name, depth in depths.items()
    ]


def _list_colours(model: Model, triangle_areas: Sequence[Floats]) -> list[str]:
    area_by_code = Counter[int]()
    for component, areas in zip(model.components, triangle_areas, strict=True):
        mesh, override_rgb = component.mesh, component.material_override.rgb
        has_colour = [
            bool(override_rgb) or not (material.texture or material.rgb == DEFAULT_RGB)
            for material in mesh.materials
        ]
        is_coloured = np.array(has_colour)[mesh.read_array("surface_of_triangle")]
        rgb = mesh.compute_triangle_rgb(override_rgb)[is_coloured]
        srgb = np.rint(linear_to_srgb(rgb.clip(0, 1)) * 255).astype(int)
        codes, indices = np.unique(srgb @ [2**16, 2**8, 1], return_inverse=True)
        code_areas = np.bincount(indices, areas[is_coloured])
        area_by_code.update(dict(zip(codes.tolist(), code_areas, strict=True)))
    return [f"#{code:06x}" for code, _ in area_by_code.most_common(_MAX_COLOUR_COUNT)]


def _iter_problems(
    loader: ModelLoader, model: Model, extents_m: Floats, units_from: str
) -> Iterator[str]:
    for name in loader.missing_textures:
        yield f"The texture {name} is missing or corrupt. Put it in the model's directory."
    for library in dict.fromkeys(metadata.missing_library for metadata in loader.metadata):
        if library:
            yield f"Its materials, {library}, are missing or empty. Put that file beside the model."
    yield from loader.warnings
    if units_from == "guess":
        yield "It declares no unit. If the size is wrong, give --units, and 'units' in the scene."
    elif not _PLAUSIBLE_SIZE_RANGE_M[0] < extents_m.max() < _PLAUSIBLE_SIZE_RANGE_M[1]:
        size = format_extents(extents_m.tolist())
        yield f"At {size}, its unit may be wrong: 'units' overrides it."
    is_colourless = [component.colourless for component in model.components]
    if any(is_colourless):
        yield (
            f"{'It has' if all(is_colourless) else 'Some surfaces have'} no colour, or only the "
            "exporter's default. Frames show random materials there until `synth match` gives one."
        )
    if extents_m.min() < 1e-6 * extents_m.max():
        yield "It is flat, so it is invisible when viewed edge-on."
    if loader.triangle_count > _HIGH_TRIANGLE_COUNT:
        yield (
            f"It has over {_HIGH_TRIANGLE_COUNT:,} triangles. 'max_triangles' in the scene "
            "decimates it, which speeds up labelling."
        )
    repairs = (repair for metadata in loader.metadata for repair in metadata.repairs)
    yield from (f"Repaired: {repair}" for repair in dict.fromkeys(repairs))


def inspect_converted_model(
    path: Path, loader: ModelLoader, units: str | None
) -> tuple[Inspection, list[tuple[Floats, Ints]]]:
    """Return an imported model's inspection, and each mesh's vertices in metres and triangles."""
    model = loader.build_model({}, {})
    meshes = [
        (transform_points(pose, component.mesh.vertices), component.mesh.triangles)
        for component, pose in zip(model.components, model.compute_component_poses({}), strict=True)
    ]
    extents = np.ptp(np.concatenate([compute_bounds(vertices) for vertices, _ in meshes]), axis=0)
    units_from = "option" if units else "file" if model.unit_m else "guess"
    if units_from == "guess":
        units = _infer_units(path, float(extents.max()))
    scale = model.compute_import_transform(units, None)[0, 0]
    meshes = [(vertices * scale, triangles) for vertices, triangles in meshes]
    areas = [compute_norms(compute_area_vectors(*mesh)) / 2 for mesh in meshes]
    # The area in a mesh file's metadata includes the duplicate faces that were merged.
    area = sum(map(np.sum, areas)) if loader.is_robot else loader.metadata[0].area * scale**2
    x, y, z = (float(f"{side:.7g}") for side in extents * scale)
    inspection = Inspection(
        model=str(path),
        units=units or format_unit(model.unit_m or 1),
        units_from=units_from,
        up=model.up or _infer_up_axis(path),
        up_from="file" if model.up else "guess",
        extents_m=(x, y, z),
        area_m2=float(f"{area:.7g}"),
        triangles=loader.triangle_count,
        part_count=sum(len(assembly.instances.shapes) for assembly in loader.assemblies),
        parts=_list_named_parts(loader),
        colours=_list_colours(model, areas),
        colourless=all(component.colourless for component in model.components),
        textures=sorted({name for metadata in loader.metadata for name in metadata.textures}),
        missing_textures=loader.missing_textures,
        joints=list(model.free_joints),
        problems=list(_iter_problems(loader, model, extents * scale, units_from)),
    )
    return inspection, meshes


def inspect(model: str | Path, *, units: str | None = None) -> Inspection:
    """Import a model as a render would, and report its size, parts, colours and problems.

    Args:
        model: The path of a CAD, mesh or URDF file.
        units: A length unit such as "mm", which overrides the declared or inferred one.

    Raises:
        SynthError: If `units` is unknown, or the file cannot be imported.
    """
    units = validate_units(units)
    loader = ModelLoader.from_path(Path(model), ModelFileIndex())
    run_conversions(loader.list_import_tasks())
    return inspect_converted_model(Path(model), loader, units)[0]


@dataclass(frozen=True)
class ShapeSignature:
    """Identifies two exports of one part, whatever their tessellation."""

    radius_m: float  # the surface's root mean square distance from its centroid
    shape: tuple[float, ...]  # invariant to scale and rotation

    @staticmethod
    def from_meshes(meshes: Sequence[tuple[Floats, Ints]]) -> ShapeSignature:
        """Compute the signature from the exact area moments of `(vertices, triangles)` pairs."""
        origin = meshes[0][0][0]
        area = 0.0
        first_moment = np.zeros(3)
        second_moment = np.zeros((3, 3))
        for vertices, triangles in meshes:
            points = vertices - origin
            areas = compute_norms(compute_area_vectors(points, triangles)) / 2
            weights = np.bincount(triangles.ravel(), areas.repeat(3), len(points))
            sums = np.asarray(sum(points[corner] for corner in triangles.T))
            area += areas.sum()
            first_moment += weights @ points / 3
            second_moment += ((points.T * weights) @ points + (sums.T * areas) @ sums) / 12
        centroid = first_moment / area
        covariance = second_moment / area - np.outer(centroid, centroid)
        deviations = np.sqrt(np.linalg.eigvalsh(covariance).clip(0))
        radius = float(np.linalg.norm(deviations))
        max_radius = max(compute_norms(points - origin - centroid).max() for points, _ in meshes)
        ratios = [*(deviations / radius + 0.05), area**0.5 / radius, max_radius / radius]
        return ShapeSignature(radius, tuple(np.log(ratios).tolist()))

    def has_same_shape(self, other: ShapeSignature) -> bool:
        return bool((abs(np.subtract(self.shape, other.shape)) < _SHAPE_TOLERANCE).all())

    def has_same_size(self, other: ShapeSignature) -> bool:
        return abs(self.radius_m / other.radius_m - 1) < _SIZE_TOLERANCE
