"""The OBJ importer. Blender reads a UTF-8 copy that references the normalised MTL text."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

import bpy
import numpy as np

from synth.blender.importers.builder import (
    DEFAULT_BODY_NAME,
    IDENTITY_AXES,
    MAX_COORDINATE,
    AssemblyBuilder,
    InvalidVertexError,
    extract_meshes,
)
from synth.blender.importers.precision import find_far_centre
from synth.blender.importers.text_meshes import (
    describe_statement,
    find_invalid_vertices,
    replace_decimal_commas,
)
from synth.core.geometry import Floats, get_metres_per_unit, make_translation
from synth.utils.asset_paths import decode_text, get_reference_name

# SketchUp, Rhino and SolidWorks name the unit in a comment.
_UNIT = re.compile(r"^#.*\bunits?\b(?: are| is| in)?[ :=]+(\w+)", re.IGNORECASE | re.MULTILINE)
_VERTEX = re.compile(r"\n[ \t]*v" + r"[ \t]+([^\s#]+)" * 3)
_MAX_UNUSED_RATIO = 0.05


def _import_text(text: str, mtl_text: str) -> None:
    with TemporaryDirectory() as directory:
        library_path = Path(directory, f"{DEFAULT_BODY_NAME}.mtl")
        path = library_path.with_suffix(".obj")
        library_path.write_bytes(mtl_text.encode(errors="surrogateescape"))
        path.write_bytes(f"mtllib {library_path.name}{text}\n".encode())
        split_groups = text.count("\no ") <= 1
        bpy.ops.wm.obj_import(filepath=str(path), use_split_groups=split_groups, **IDENTITY_AXES)


def _mark_vertices(text: str, statements: list[re.Match[str]]) -> str:
    """Give `statements` a coordinate that the builder rejects. Blender would read NaN as 0."""
    starts = [0, *(statement.end() for statement in statements)]
    ends = [*(statement.start() for statement in statements), len(text)]
    fragments = (text[start:end] for start, end in zip(starts, ends, strict=True))
    return f"\nv {2 * MAX_COORDINATE} 0 0".join(fragments)


def _shift_vertices(text: str, offset: Floats) -> str:
    x, y, z = offset.tolist()

    def shift_vertex(vertex: re.Match[str]) -> str:
        return f"\nv {float(vertex[1]) - x} {float(vertex[2]) - y} {float(vertex[3]) - z}"

    return _VERTEX.sub(shift_vertex, text.replace("\\\n", " "))


def _describe_truncation(text: str) -> list[str]:
    """Return a warning if many vertices are unused, as in a truncated file. OBJ has no trailer."""
    ends_with_face = text[-200:].rstrip().rpartition("\n")[2].startswith("f ")
    vertex_count = text.count("\nv ")
    unused_count = vertex_count - sum(len(mesh.vertices) for mesh in bpy.data.meshes)
    if not ends_with_face or unused_count <= _MAX_UNUSED_RATIO * vertex_count:
        return []
    return [
        f"No face uses {unused_count:,} of its {vertex_count:,} vertices, so it may be truncated. "
        "If part of it is missing, copy or export it again."
    ]


def import_model(builder: AssemblyBuilder) -> None:
    text = replace_decimal_commas(decode_text(builder.path.read_bytes()))
    unit = _UNIT.search(text, 0, 2000)
    matrix = builder.set_coordinate_system(get_metres_per_unit(unit[1]) if unit else None, None)
    if not builder.request.mtl_text and (
        library_match := re.search(r"mtllib[ \t]+(\S[^\r\n]*)", text)
    ):
        builder.metadata.missing_library = get_reference_name(library_match[1].strip())
    text = "\n" + text.replace("mtllib", "#tllib").replace("\r\n", "\n").replace("\r", "\n")
    invalid_statements = list(find_invalid_vertices(text, "v"))
    text = _mark_vertices(text, invalid_statements)
    _import_text(text, builder.request.mtl_text)
    corners = [
        blender_object.bound_box
        for blender_object in bpy.data.objects
        if blender_object.type == "MESH"
    ]
    if corners and (offset := find_far_centre(np.reshape(corners, (-1, 3)))) is not None:
        for blocks in (bpy.data.objects, bpy.data.meshes, bpy.data.materials):
            bpy.data.batch_remove(list(blocks))
        _import_text(_shift_vertices(text, offset), builder.request.mtl_text)
        matrix = matrix @ make_translation(offset)
    builder.metadata.warnings += _describe_truncation(text)
    del text
    defined_names = re.findall(r"^newmtl (.*)", builder.request.mtl_text, re.MULTILINE)
    for material in list(bpy.data.materials):
        if material.name not in defined_names:
            bpy.data.materials.remove(material)
    try:
        extract_meshes(builder, matrix)
    except InvalidVertexError:  # raised only if a face uses the vertex
        raise InvalidVertexError(describe_statement(invalid_statements[0])) from None
