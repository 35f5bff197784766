"""The OFF importer. Existing libraries fan concave faces and drop colours."""

import re

import numpy as np

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.text_meshes import build_coloured_shape
from synth.core.geometry import Array
from synth.utils.asset_paths import decode_text
from synth.utils.errors import SynthError

_MSVC_NAN = re.compile(r"1[.,]#(?:IN|QNAN|SNAN|IO|QO|J)\w*|nan\(\w*\)", re.IGNORECASE)


def _parse_colours(rows: list[list[str]]) -> Array | None:
    """Return `(n, 3)` sRGB from 0 to 1, or None if no row has a colour. Other rows are grey."""
    if not any(len(row) >= 3 for row in rows):
        return None
    values = np.array([row[:3] if len(row) >= 3 else ["nan"] * 3 for row in rows], float)
    return np.asarray(np.nan_to_num(values / (255 if np.nanmax(values) > 1 else 1), nan=0.6))


def import_model(builder: AssemblyBuilder) -> None:
    text = _MSVC_NAN.sub("nan", decode_text(builder.path.read_bytes()))
    header, _, text = re.sub(r"#[^\r\n]*", "", text).partition("OFF")
    rows = [row for row in map(str.split, text.replace(",", ".").splitlines()) if row]
    vertex_count, face_count = map(int, rows[0][:2])
    points = rows[1 : 1 + vertex_count]
    faces = rows[1 + vertex_count :][:face_count]
    corner_counts = np.array([row[0] for row in faces], int)
    corners = [index for row in faces for index in row[1 : 1 + int(row[0])]]
    if len(faces) < face_count or len(corners) < corner_counts.sum():
        raise SynthError(
            f"is truncated: its header declares {face_count:,} faces, but the data ends early. "
            "Copy or export it again."
        )
    if faces:
        colour_column = 6 if "N" in header else 3
        shape, _, _ = build_coloured_shape(
            builder,
            np.array([row[:3] for row in points], float),
            np.array(corners, int),
            corner_counts,
            _parse_colours([row[colour_column:] for row in points]) if "C" in header else None,
            _parse_colours([row[1 + int(row[0]) :] for row in faces]),
        )
        builder.add_body(shape)
