"""The STL importer. Blender's parser is faster, but only trimesh reads solid names and colours."""

import re
from io import BytesIO

import bpy
import numpy as np

from synth.blender.importers.builder import (
    DEFAULT_BODY_NAME,
    IDENTITY_AXES,
    AssemblyBuilder,
    InvalidVertexError,
    extract_meshes,
    validate_vertices,
)
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    VERTEX_COLOUR_MATERIAL,
    decode_vertex_colours,
)
from synth.blender.importers.text_meshes import (
    describe_statement,
    find_invalid_vertices,
    replace_decimal_commas,
)
from synth.core.geometry import Array, Ints
from synth.utils.asset_paths import decode_text

_HEADER_BYTES = 84
_FACET_BYTES = 50
_FACET = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attributes", "<u2")])


def _decode_facet_colours(header: bytes, bits: Ints) -> Array | None:
    """Return `(t, 3)` sRGB from the attribute `bits`, or None if they hold no colour.

    Uses Materialise's convention if `header` has a colour, and VisCAM's otherwise.
    """
    channels = (bits[:, None] >> [0, 5, 10] & 31) / 31
    is_flagged = bits >> 15 == 1
    if header_colour := re.search(rb"COLOR=(...)", header, re.DOTALL):
        rgb = np.frombuffer(header_colour[1], np.uint8) / 255
        # Facets with no bits set, or with the 5-bit rounding of the header's colour, use it too.
        uses_header_colour = is_flagged | (bits == 0) | (abs(channels - rgb) < 1 / 24).all(axis=1)
        return np.where(uses_header_colour[:, None], rgb, channels)
    return np.where(is_flagged[:, None], channels[:, ::-1], 0.6) if is_flagged.any() else None


def import_model(builder: AssemblyBuilder) -> None:
    content = builder.path.read_bytes()
    is_binary = b"\0" in content[:8000]
    size_bytes = _HEADER_BYTES + _FACET_BYTES * int.from_bytes(content[80:84], "little")
    if is_binary and size_bytes == len(content) and b"COLOR=" not in content[:80]:
        facets = np.frombuffer(content, _FACET, offset=_HEADER_BYTES)
        if not (facets["attributes"] >> 15).any():
            validate_vertices(facets["vertices"].reshape(-1, 3))  # Blender would read NaN as 0
            bpy.ops.wm.stl_import(filepath=str(builder.path), **IDENTITY_AXES)
            for blender_object in bpy.data.objects:
                blender_object.name = DEFAULT_BODY_NAME
            return extract_meshes(builder)

    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    if is_binary:
        # Streaming exporters leave a facet count of 0, or that of the first solid.
        facet_count, trailing_bytes = divmod(len(content) - _HEADER_BYTES, _FACET_BYTES)
        if not trailing_bytes:
            content = content[:80] + facet_count.to_bytes(4, "little") + content[84:]
            size_bytes = len(content)
        loaded = load_stl_binary(BytesIO(content[:size_bytes]))
    else:
        text = replace_decimal_commas(
            decode_text(content).replace("\r\n", "\n").replace("\r", "\n")
        )
        if statement := next(find_invalid_vertices(f"\n{text}", "(?i:vertex)"), None):
            raise InvalidVertexError(describe_statement(statement))
        loaded = load_stl_ascii(BytesIO(text.encode()))
    for name, solid in loaded.get("geometry", {DEFAULT_BODY_NAME: loaded}).items():
        shape = {"vertices": solid["vertices"], "triangles": solid["faces"]}
        material = COLOURLESS_MATERIAL
        if is_binary:
            bits = solid["face_attributes"]["stl"].astype(int)
            if (colours := _decode_facet_colours(content[:80], bits)) is not None:
                shape["colours"] = decode_vertex_colours(colours)[:, None].repeat(3, 1)
                material = VERTEX_COLOUR_MATERIAL
        builder.add_body(builder.material_table.assign_material(shape, material), name)
    return None
