"""The importer of binary and text FBX, by Blender's importer (ufbx)."""

import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator

import bpy
import numpy as np

from synth.blender.importers.builder import AssemblyBuilder, extract_meshes
from synth.blender.importers.materials import get_block_name
from synth.blender.importers.precision import (
    find_far_centre,
    list_far_objects,
    matches_float32,
    restore_location,
    restore_vertices,
)
from synth.blender.meshes import read_values
from synth.core.geometry import Floats
from synth.utils.asset_paths import decode_text

_VERTICES = re.compile(rb"Vertices(?:d(.{12})|:\s*(?:\*\d+\s*\{\s*a:)?([^}:]*))", re.DOTALL)
_MODEL = re.compile(rb'\0\x01ModelS|Model: \d+, "Model::([^"]*)"')
_TRANSLATION = re.compile(
    rb'Lcl Translation(?:S\0{4}S.{4,8}?D(.{8})D(.{8})D(.{8})|", *"", *"[^"]*",([^\r\n]*))',
    re.DOTALL,
)


def _parse_number(token: bytes) -> float:
    try:
        return float(token.split()[0])
    except ValueError:  # such as 1.#QNAN
        return np.nan


def _iter_vertices(content: bytes) -> Iterator[Floats]:
    for match in _VERTICES.finditer(content):
        if match[1] and content[match.start() - 1] == len("Vertices"):
            _, is_compressed, byte_count = struct.unpack("<III", match[1])
            data = content[match.end() : match.end() + byte_count]
            values = np.frombuffer(zlib.decompress(data) if is_compressed else data, "<f8")
        else:
            tokens = (match[2] or b"").split(b",")
            values = np.array([_parse_number(token) for token in tokens if token.strip()])
        if len(values) and not len(values) % 3:
            yield values.reshape(-1, 3)


def _iter_translations(content: bytes) -> Iterator[tuple[str, Floats]]:
    """Yield each model's name and translation, which is 0 if it has none."""
    models = list(_MODEL.finditer(content))
    ends = [model.start() for model in models[1:]] + [len(content)]
    for model, end in zip(models, ends, strict=False):
        name = model[1]
        if name is None:  # a binary string follows its length, whose high bytes are 0
            name = content[content.rfind(b"\0", 0, model.start()) + 1 : model.start()]
        if not (match := _TRANSLATION.search(content, model.end(), end)):
            yield decode_text(name), np.zeros(3)
        elif match[4]:
            yield decode_text(name), np.array([*map(_parse_number, match[4].split(b","))])
        else:
            yield decode_text(name), np.frombuffer(b"".join(match.groups()[:3]), "<f8")


def _restore_coordinates(content: bytes, root_matrix: Floats) -> None:
    """Restore the far and invalid coordinates that Blender rounded to float32 or read as 0."""
    unmatched_meshes = list(bpy.data.meshes)
    for vertices in _iter_vertices(content):
        if np.isfinite(vertices).all() and find_far_centre(vertices) is None:
            continue
        for mesh in unmatched_meshes:
            if len(mesh.vertices) == len(vertices):
                rounded = read_values(mesh.attributes["position"].data, "vector", 3)
                if matches_float32(vertices, rounded):
                    restore_vertices(mesh, vertices)
                    unmatched_meshes.remove(mesh)
                    break
    if far_objects := {get_block_name(entry): entry for entry in list_far_objects()}:
        name_counts = Counter[str]()
        for name, location in _iter_translations(content):
            unique_name = f"{name}.{name_counts[name]:03}" if name_counts[name] else name
            name_counts[name] += 1
            if unique_name in far_objects:
                restore_location(far_objects[unique_name], location, root_matrix)


def _read_global_setting(content: bytes, name: bytes, default: float) -> float:
    if match := re.search(rb'"%s"(?:, *"[^"]*")+, *([-+.\deE]+)' % name, content):
        return float(match[1])
    pattern = rb"\0%sS.{0,40}?S\0\0\0\0(?:D(.{8})|I(.{4}))" % name  # after its empty flags
    if match := re.search(pattern, content, re.DOTALL):
        return float(struct.unpack("<d" if match[1] else "<i", match[1] or match[2])[0])
    return default


def import_model(builder: AssemblyBuilder) -> None:
    bpy.ops.wm.fbx_import(filepath=str(builder.path), use_anim=False, use_custom_props=False)
    content = builder.path.read_bytes()
    unit_cm = _read_global_setting(content, b"UnitScaleFactor", 1)
    up_axis = "xyz"[int(_read_global_setting(content, b"UpAxis", 1))]
    root_matrix = builder.set_coordinate_system(unit_cm / 100, up_axis)  # Blender has applied it
    _restore_coordinates(content, root_matrix)
    extract_meshes(builder)
