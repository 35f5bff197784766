"""The STEP and IGES importer. Open CASCADE (cascadio) tessellates the file to glTF."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import cascadio
import numpy as np

from synth.blender.importers.builder import DEFAULT_BODY_NAME, AssemblyBuilder, InvalidVertexError
from synth.blender.importers.gltf import GltfImporter
from synth.blender.importers.precision import find_far_centre, matches_float32
from synth.core.geometry import Floats, Vector, get_metres_per_unit, make_scaling, make_translation
from synth.utils.asset_paths import decode_text
from synth.utils.errors import SynthError

# Both tolerances are scale-invariant, so tessellation does not depend on the unit.
_RELATIVE_DEFLECTION = 0.02
_ANGULAR_DEFLECTION_RAD = 0.3
_STEP_SIGNATURE = b"ISO-10303"
_SI_PREFIX_SCALES = {"MICRO": 1e-6, "MILLI": 1e-3, "CENTI": 1e-2, "DECI": 0.1, "KILO": 1e3}
_GENERATED_NAME = re.compile(r"=>.*|NAUO\d+|SOLID|COMPOUND|SHELL|Open CASCADE.*|\d{1,3}")
_OCCURRENCE = re.compile(
    r"NEXT_ASSEMBLY_USAGE_OCCURRENCE\s*\(\s*'([^']*)'\s*,\s*'([^']*)'[^#]*#\d+\s*,\s*#(\d+)"
)
_LINK = re.compile(
    r"#(\d+)\s*=\s*PRODUCT_DEFINITION(?:_FORMATION\w*)?\s*\((?:'[^']*'|[^#'])*#(\d+)"
)
_PRODUCT = re.compile(r"#(\d+)\s*=\s*PRODUCT\s*\(\s*'([^']*)'\s*,\s*'([^']*)'")
_POINT = re.compile(
    rb"(#(\d+)\s*=\s*CARTESIAN_POINT\s*\(\s*(?:'[^']*')+\s*,\s*\()"
    + b",".join([rb"\s*([-+.\dEe]+)\s*"] * 3)
    + rb"\)"
)
_TRANSFORMATION = re.compile(rb"ITEM_DEFINED_TRANSFORMATION[^#;]*#(\d+)\s*,\s*#(\d+)")
_PLACEMENT = re.compile(rb"#(\d+)\s*=\s*AXIS2_PLACEMENT_3D\s*\(\s*(?:'[^']*')+\s*,\s*#(\d+)")
_INVALID_STEP_POINT = re.compile(
    rb"CARTESIAN_POINT\s*\(\s*(?:'[^']*')+\s*,\s*\("
    rb"(?:[-+.\d,\s]++|[Ee](?!\+?[1-9]\d\d))*+[EenNiI#][^;]*"
)
_INVALID_IGES_NUMBER = re.compile(rb"(?im)(?:^|,)[-+ ]*(?:nan|inf|1\.#)[\w()]{0,8}[,;]")
_MAX_SAMPLED_POINTS = 10_000
_MIN_OFFSET_M = 100


def _parse_unit_m(text: str) -> float:
    for name in re.findall(r"CONVERSION_BASED_UNIT\s*\(\s*'(\w+)'", text):
        if unit_m := get_metres_per_unit(name):
            return unit_m
    if metric := re.search(r"SI_UNIT\s*\(\s*\.?(\w*)[.$]\s*,\s*\.METRE\.", text):
        return _SI_PREFIX_SCALES.get(metric[1], 1.0)
    iges = re.search(r",\d+H(IN|INCH|FT|MM|CM|M|UM),", text[:2000])
    return (iges and get_metres_per_unit(iges[1])) or 0.001


def _parse_product_names(text: str) -> dict[str, str]:
    """Return the product name for each occurrence label, which SolidWorks and Creo only number."""
    links = dict(_LINK.findall(text))
    products = {key: (name.strip() or code) for key, code, name in _PRODUCT.findall(text)}
    return {
        label: products.get(links.get(links.get(definition_id, ""), ""), "")
        for *labels, definition_id in _OCCURRENCE.findall(text)
        for label in labels
        if label.strip()
    }


def _find_offsets(content: bytes, unit_m: float) -> tuple[Floats | None, Floats | None]:
    """Return a point of far geometry and a far placement, in the file's unit, or None for each."""
    placements = _PLACEMENT.findall(content)
    placement_points = {point_id for _, point_id in placements}
    points = _POINT.findall(content)
    geometry = [point[2:] for point in points if point[1] not in placement_points]
    if sample := geometry[:: len(geometry) // _MAX_SAMPLED_POINTS + 1]:
        low, median, high = np.percentile(np.array(sample, float), (10, 50, 90), axis=0)
        is_far = find_far_centre(np.array([low, high])) is not None
        if is_far and abs(median).max() * unit_m > _MIN_OFFSET_M:
            return median, None
    # Planes and axes have placements too, and theirs may be anywhere.
    part_ids = {key for pair in _TRANSFORMATION.findall(content) for key in pair}
    part_points = {point_id for key, point_id in placements if key in part_ids}
    origins = np.array([point[2:] for point in points if point[1] in part_points], float)
    if origins.size and abs(origins).max() * unit_m > _MIN_OFFSET_M:
        return None, origins[abs(origins).max(axis=1).argmax()]
    return None, None


def _shift_points(content: bytes, offset: Floats, radius: float = np.inf) -> bytes:
    """Subtract `offset` from the points within `radius` of it."""

    def shift_point(point: re.Match[bytes]) -> bytes:
        coordinates = np.array(point.groups()[2:], float) - offset
        if abs(coordinates).max() > radius:
            return point[0]
        return point[1] + b"%.15E,%.15E,%.15E)" % tuple(coordinates)

    return _POINT.sub(shift_point, content)


def _tessellate(
    content: bytes, builder: AssemblyBuilder, offset_m: Vector = (0, 0, 0)
) -> GltfImporter:
    is_step = _STEP_SIGNATURE in content[:2000]
    glb = cascadio.load(
        content,
        "step" if is_step else "iges",
        _RELATIVE_DEFLECTION,
        _ANGULAR_DEFLECTION_RAD,
        tol_relative=True,
    )
    if not glb:
        raise SynthError("has no readable solid or surface. Export it again.")
    with TemporaryDirectory() as directory:
        glb_path = Path(directory, "meshed.glb")
        glb_path.write_bytes(glb)
        importer = GltfImporter(glb_path, builder)
    # Open CASCADE keeps the file's axes, and gives STEP in metres but IGES in millimetres.
    importer.add_nodes(make_translation(offset_m) @ make_scaling([1.0 if is_step else 0.001] * 3))
    return importer


def _remove_offset(content: bytes, builder: AssemblyBuilder, unit_m: float) -> tuple[bytes, Floats]:
    """Move a far STEP model to the origin, as cascadio rounds vertices and placements to float32.

    Returns the new content, and the offset in metres.
    """
    geometry_offset, placement_offset = _find_offsets(content, unit_m)
    if geometry_offset is not None:  # shifting every point shifts the whole assembly
        return _shift_points(content, geometry_offset), geometry_offset * unit_m
    if placement_offset is not None:
        # Shifting only the far placements is valid if every part is under one, so compare.
        radius = float(abs(placement_offset).max()) / 2
        shifted = _shift_points(content, placement_offset, radius)
        expected, actual = AssemblyBuilder(builder.request), AssemblyBuilder(builder.request)
        _tessellate(content, expected)
        _tessellate(shifted, actual, placement_offset * unit_m)
        if matches_float32(actual.build_instances().matrices, expected.build_instances().matrices):
            return shifted, placement_offset * unit_m
    return content, np.zeros(3)


def import_model(builder: AssemblyBuilder) -> None:
    content = builder.path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    if external_file := re.search(rb"(?i)DOCUMENT_FILE\s*\(\s*'([^']+\.ste?p)'", content):
        raise SynthError(
            f"references parts in external files, such as {decode_text(external_file[1])}. "
            "Export it as one file."
        )
    is_step = _STEP_SIGNATURE in content[:2000]
    if invalid := (_INVALID_STEP_POINT if is_step else _INVALID_IGES_NUMBER).search(content):
        raise InvalidVertexError(decode_text(invalid[0][:100]).strip(",;"))
    text = decode_text(content)
    unit_m = _parse_unit_m(text)
    builder.set_coordinate_system(unit_m, None)
    builder.has_exact_normals = True
    content, offset_m = _remove_offset(content, builder, unit_m)
    importer = _tessellate(content, builder, offset_m)
    products = _parse_product_names(text)
    metadata = builder.metadata
    for node_index, name in enumerate(metadata.names):
        if _GENERATED_NAME.fullmatch(name):
            part_name = products.get(name) or importer.mesh_names.get(node_index, "")
            if _GENERATED_NAME.fullmatch(part_name) or not part_name:  # a body of its parent
                part_name = "" if metadata.parents[node_index] >= 0 else DEFAULT_BODY_NAME
            metadata.names[node_index] = part_name
