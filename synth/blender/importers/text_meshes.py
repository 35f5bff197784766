"""Helpers for the importers of polygon meshes in text formats."""

import re
from collections.abc import Iterator

from synth.blender.importers.builder import MAX_COORDINATE, AssemblyBuilder, triangulate_polygons
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    VERTEX_COLOUR_MATERIAL,
    decode_vertex_colours,
)
from synth.core.assembly import Shape
from synth.core.geometry import Array, Ints

_DECIMAL_COMMA_LINE = re.compile(r"^[ \t]*(?:v[tn]?|vertex|facet)[ \t].*\d,\d.*", re.I | re.M)
_MAX_SEARCH_LENGTH = 100_000
_COMMON_NUMBER = r"[ \t]++[-+]?+\d{1,15}+(?:\.\d*+)?+(?:[eE](?:-\d++|\+?0*\d))?"


def _has_varying_colours(colours: Array | None) -> bool:
    return colours is not None and bool((colours != colours[0]).any())


def build_coloured_shape(
    builder: AssemblyBuilder,
    vertices: Array,
    corners: Ints,
    corner_counts: Ints,
    vertex_rgb: Array | None,
    face_rgb: Array | None,
) -> tuple[Shape, Ints, Ints]:
    """Return the shape, and each triangle's corners and polygon. Colours are sRGB from 0 to 1."""
    triangle_corners, faces = triangulate_polygons(vertices[corners], corner_counts)
    shape: Shape = {"vertices": vertices, "triangles": corners[triangle_corners]}
    # If a file has both face and vertex colours, the uniform ones are the exporter's default.
    if face_rgb is not None and (
        _has_varying_colours(face_rgb) or not _has_varying_colours(vertex_rgb)
    ):
        shape["colours"] = decode_vertex_colours(face_rgb)[faces[:, None].repeat(3, 1)]
    elif vertex_rgb is not None:
        shape["colours"] = decode_vertex_colours(vertex_rgb)[shape["triangles"]]
    material = VERTEX_COLOUR_MATERIAL if "colours" in shape else COLOURLESS_MATERIAL
    return builder.material_table.assign_material(shape, material), triangle_corners, faces


def replace_decimal_commas(text: str) -> str:
    """Return OBJ or STL `text` with decimal points in its coordinates. Names keep their commas."""
    if not _DECIMAL_COMMA_LINE.search(text, 0, _MAX_SEARCH_LENGTH):
        return text
    return _DECIMAL_COMMA_LINE.sub(lambda line: line[0].replace(",", "."), text)


def _is_valid_coordinate(token: str) -> bool:
    try:
        return abs(float(token)) < MAX_COORDINATE
    except ValueError:  # such as 1.#QNAN or -nan(ind)
        return False


def find_invalid_vertices(text: str, keyword: str) -> Iterator[re.Match[str]]:
    """Yield each `keyword` statement that has a NaN, infinite or malformed coordinate.

    Lines end in a line feed alone. Each match starts with the line feed before its statement.
    """
    # The lookahead rejects nearly every line inside the regex engine, which keeps this fast.
    pattern = rf"\n[ \t]*+{keyword}(?!(?:{_COMMON_NUMBER}){{3}}\s)[ \t]((?:.*\\\n)*.*)"
    for statement in re.finditer(pattern, text):
        arguments = re.split(r"(?<!\.)#", statement[1])[0].replace("\\\n", " ")
        if not all(map(_is_valid_coordinate, arguments.replace(",", ".").split()[:3])):
            yield statement


def describe_statement(statement: re.Match[str]) -> str:
    """Return the line number and text of a match from `find_invalid_vertices`."""
    line_number = statement.string.count("\n", 0, statement.start()) + 1
    return f"line {line_number} ({statement[0].strip()[:80]})"
