"""The PLY importer, by plyfile. Blender's importer drops face colours and textures."""

import re
from io import BytesIO
from typing import Any

import numpy as np
from plyfile import PlyData, PlyElementParseError

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.text_meshes import build_coloured_shape
from synth.core.geometry import Array
from synth.utils.asset_paths import decode_text

_CORNER_LISTS = ("vertex_indices", "vertex_index")
_UV_NAMES = ("s t", "u v", "texture_u texture_v", "texture_s texture_t")


def _find_columns(table: Array, *choices: str) -> Array | None:
    """Return the columns of the first of `choices` whose names are all in `table`, or None."""
    for names in map(str.split, choices):
        if set(names) <= set(table.dtype.names or ()):
            return np.column_stack([table[name] for name in names])
    return None


def _read_colours(table: Array) -> Array | None:
    rgb = _find_columns(table, "red green blue", "diffuse_red diffuse_green diffuse_blue", "r g b")
    if rgb is None or rgb.dtype.kind == "f":
        return rgb if rgb is None or rgb.max() <= 1 else rgb / 255
    return rgb / (65535 if rgb.max() > 255 else 255)


def _flatten_lists(lists: Array) -> Array:
    return np.concatenate(list(lists)) if lists.dtype == object else lists.ravel()


def _parse_ply(builder: AssemblyBuilder) -> tuple[Any, list[str]]:
    """Return the parsed file, and the texture file names in its header."""
    content = builder.path.read_bytes()
    header = content[: content.index(b"end_header")]
    texture_names = re.findall(
        r"comment TextureFile ([^\r\n]+)", decode_text(header), re.IGNORECASE
    )
    if header.isascii() and b"format binary" in header:
        try:  # a file with only triangles is memory-mapped
            list_lengths = dict.fromkeys(_CORNER_LISTS, 3) | {"texcoord": 6}
            ply = PlyData.read(str(builder.path), known_list_len={"face": list_lengths})
            return ply, texture_names
        except PlyElementParseError:
            pass
    ascii_header = decode_text(header).encode("ascii", "replace")
    if b"format ascii" in header:  # text may have more digits than its declared type holds
        ascii_header = re.sub(
            rb"property float(?:32)? ([xyz])\b", rb"property double \1", ascii_header
        )
    return PlyData.read(BytesIO(ascii_header + content[len(header) :])), texture_names


def import_model(builder: AssemblyBuilder) -> None:
    ply, texture_names = _parse_ply(builder)
    if "face" not in ply or not ply["face"].count:
        return
    points = ply["vertex"].data
    faces = ply["face"].data
    lists = next(faces[name] for name in _CORNER_LISTS if name in faces.dtype.names)
    corner_counts = (
        np.fromiter(map(len, lists), int) if lists.dtype == object else np.full(len(lists), 3)
    )
    vertices = np.column_stack([points[axis] for axis in "xyz"])
    corners = _flatten_lists(lists).astype(int)
    shape, triangle_corners, face_indices = build_coloured_shape(
        builder, vertices, corners, corner_counts, _read_colours(points), _read_colours(faces)
    )
    if (normals := _find_columns(points, "nx ny nz")) is not None:
        shape["corner_normals"] = normals[shape["triangles"]]
    needs_uvs = texture_names or builder.request.texture_path
    if needs_uvs and "texcoord" in faces.dtype.names:
        shape["uvs"] = _flatten_lists(faces["texcoord"]).reshape(-1, 2)[triangle_corners]
    elif needs_uvs and (uvs := _find_columns(points, *_UV_NAMES)) is not None:
        shape["uvs"] = uvs[shape["triangles"]]
    if texture_names and "uvs" in shape:
        table = builder.material_table
        materials = [table.create_textured_material(name.strip()) for name in texture_names]
        material_indices = np.array([*map(table.add_material, materials)])
        column = _find_columns(faces, "texnumber")
        texture_indices = np.zeros_like(face_indices) if column is None else column[face_indices, 0]
        shape["surface_of_triangle"] = material_indices.take(texture_indices, mode="clip")
    builder.add_body(shape)
