"""Finds the files that a model file refers to, without importing the model."""

import html
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synth.core.assembly import validate_model_size
from synth.utils.asset_paths import decode_text, get_reference_name, resolve_asset_path
from synth.utils.errors import SynthError

# Other statements are dropped: Maya and 3ds Max write `Tf 1 1 1` and `illum 4` on opaque parts,
# which Blender imports as glass.
_MTL_VALUE_KEYWORDS = {
    name.lower(): name for name in ("Kd", "Ke", "d", "Ns", "Pr", "Pm", "Pc", "Pcr", "Ps")
}
_MTL_MAP_KEYWORDS = {
    name.lower(): name for name in ("map_Kd", "map_Ke", "map_d", "map_Pr", "map_Pm", "map_Ns")
} | dict.fromkeys(("map_bump", "bump", "norm"), "map_Bump")
_MTL_MAP_OPTION = re.compile(r"-(?:type|imfchan)\s+\S+\s+|-[a-z]+(?:\s+(?:on|off|[-+.\d]+))+\s+")


@dataclass(frozen=True)
class Dependencies:
    """The existing files that a model file refers to."""

    paths: Sequence[Path] = ()  # part of the model's digest, and so of stored run ids
    cache_only_paths: Sequence[Path] = ()  # part of its cache key only
    mtl_text: str = ""  # an OBJ file's material libraries, merged and normalised


def _resolve_names(path: Path, names: Iterable[str]) -> Dependencies:
    return Dependencies([file for name in names if (file := resolve_asset_path(path, name))])


def find_by_pattern(pattern: bytes, path: Path, content: bytes) -> Dependencies:
    """Return the files whose names the one group of `pattern` captures in `content`."""
    names = (html.unescape(decode_text(name)).strip() for name in re.findall(pattern, content))
    return _resolve_names(path, names)


def find_ply_dependencies(path: Path, content: bytes) -> Dependencies:
    header = content[: content.find(b"end_header")]
    return find_by_pattern(rb"(?i)comment TextureFile ([^\r\n]+)", path, header)


def _validate_gltf_size(document: dict[str, Any]) -> None:
    counts = [accessor["count"] for accessor in document.get("accessors", [])]
    mesh_triangle_counts = [
        sum(
            counts[primitive.get("indices", primitive["attributes"].get("POSITION", 0))] // 3
            for primitive in mesh["primitives"]
        )
        for mesh in document.get("meshes", [])
    ]
    triangle_count = part_count = 0
    for node in document.get("nodes", []):
        if "mesh" in node:
            instancing = node.get("extensions", {}).get("EXT_mesh_gpu_instancing", {})
            accessors = instancing.get("attributes", {}).values()
            copy_count = max((counts[index] for index in accessors), default=1)
            triangle_count += copy_count * mesh_triangle_counts[node["mesh"]]
            part_count += copy_count
    validate_model_size(triangle_count, part_count)


def find_gltf_dependencies(path: Path, content: bytes) -> Dependencies:
    """Return the external buffers and images. Raise `SynthError` for a missing buffer."""
    try:
        if content.startswith(b"glTF"):
            content = content[20 : 20 + int.from_bytes(content[12:16], "little")]
        document = json.loads(content)
        _validate_gltf_size(document)
        buffer_uris, image_uris = (
            [item["uri"] for item in items if item.get("uri", "data:")[:5] != "data:"]
            for items in (document.get("buffers", []), document.get("images", []))
        )
        fallback_uris = {
            buffer.get("uri")
            for buffer in document.get("buffers", [])
            for name, fields in buffer.get("extensions", {}).items()
            if name.endswith("_meshopt_compression") and fields.get("fallback")
        }
    except ValueError, LookupError, AttributeError, TypeError, RecursionError:
        raise SynthError("is not valid glTF, or is truncated. Export it again.") from None
    for uri in buffer_uris:
        if uri not in fallback_uris and not resolve_asset_path(path, uri):
            raise SynthError(f"needs {uri}, which is missing. Put it in the model's directory.")
    return _resolve_names(path, buffer_uris + image_uris)


def _find_mtl_paths(path: Path, content: bytes) -> list[Path]:
    """Return the material libraries that exist. Many exporters name one that they do not write."""
    paths: list[Path | None] = []
    # A pattern that starts with a literal, not with `^`, searches a large file quickly.
    for match in re.finditer(rb"mtllib[ \t]+([^\r\n]+)", content):
        if not content[content.rfind(b"\n", 0, match.start()) + 1 : match.start()].strip():
            names = decode_text(match[1]).strip()
            if single_path := resolve_asset_path(path, names):  # one name may contain spaces
                paths.append(single_path)
            else:
                paths += [resolve_asset_path(path, name) for name in names.split()]
    if not any(paths) and b"usemtl" in content:  # both files were renamed
        paths = [resolve_asset_path(path, f"{path.stem}.mtl")]
    return [mtl_path for mtl_path in dict.fromkeys(paths) if mtl_path]


def _iter_mtl_statements(mtl_path: Path) -> Iterator[tuple[str, str]]:
    for line in decode_text(mtl_path.read_bytes()).replace("\r", "\n").split("\n"):
        if len(fields := line.strip().split(maxsplit=1)) == 2:
            yield fields[0].lower(), fields[1]


def find_obj_dependencies(path: Path, content: bytes) -> Dependencies:
    """Return the material libraries and their maps, and one library with resolved map paths."""
    validate_model_size(content.count(b"\nf "))
    mtl_paths = _find_mtl_paths(path, content)
    lines = []
    colour_maps: list[Path] = []
    other_maps: list[Path] = []
    has_opacity = False
    for mtl_path in mtl_paths:
        for keyword, value in _iter_mtl_statements(mtl_path):
            has_opacity = keyword == "d" or (has_opacity and keyword != "newmtl")
            if keyword == "newmtl":
                lines.append(f"newmtl {value}\n")
            elif keyword in _MTL_VALUE_KEYWORDS:
                lines.append(f"{_MTL_VALUE_KEYWORDS[keyword]} {value.replace(',', '.')}\n")
            elif keyword == "tr" and not has_opacity and re.fullmatch(r"0?\.\d+", value):
                lines.append(f"d {1 - float(value)}\n")  # `Tr 1` is written for opaque parts too
            elif keyword in _MTL_MAP_KEYWORDS:
                name = _MTL_MAP_OPTION.sub("", value)
                map_path = resolve_asset_path(mtl_path, name) or resolve_asset_path(path, name)
                options = "".join(_MTL_MAP_OPTION.findall(value))
                reference = map_path or get_reference_name(name)
                lines.append(f"{_MTL_MAP_KEYWORDS[keyword]} {options}{reference}\n")
                if map_path:
                    (colour_maps if keyword == "map_kd" else other_maps).append(map_path)
    return Dependencies(mtl_paths + colour_maps, other_maps, "".join(lines))
