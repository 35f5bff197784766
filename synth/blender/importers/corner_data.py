"""Reads the per-corner coordinates and attributes that a material needs from a Blender object."""

import zlib
from typing import Any

import numpy as np

from synth.blender.importers.materials import CornerSource, get_block_name
from synth.blender.meshes import read_values
from synth.core.geometry import Array, transform_points

# The RNA field and width of each attribute type that a shader can read.
_ATTRIBUTE_FIELDS = {
    "FLOAT_COLOR": ("color", 4),
    "BYTE_COLOR": ("color", 4),
    "FLOAT_VECTOR": ("vector", 3),
    "FLOAT2": ("vector", 2),
} | dict.fromkeys(("FLOAT", "INT", "INT8", "BOOLEAN"), ("value", 1))
OBJECT_DEPENDENT_KINDS = ("position", "property")  # they differ between users of one mesh


def _hash_to_unit(text: str) -> float:
    return zlib.crc32(text.encode(errors="replace")) / 2**32


class CornerReader:
    """Reads `(t, 3, width)` arrays from one instance of the dependency graph."""

    def __init__(self, instance: Any, corners: Array, triangles: Array, polygons: Array) -> None:
        """The arrays are each triangle's corner indices, vertex indices and polygon index."""
        self._instance = instance
        self._data = instance.object.data
        self.corners = corners
        self.triangles = triangles
        self.polygons = polygons
        self.vertices = read_values(self._data.attributes["position"].data, "vector", 3)

    def find_attribute(self, name: str) -> Any:
        """Return the named attribute, or for "" the default colour attribute, or else None."""
        attributes = self._data.attributes
        if name:
            attribute = attributes.get(name)
            return attribute if attribute and attribute.data_type in _ATTRIBUTE_FIELDS else None
        colours = (entry for entry in attributes if entry.data_type.endswith("_COLOR"))
        return attributes.get(attributes.default_color_name) or next(colours, None)

    def read_source(self, source: CornerSource) -> Array:
        """Return UVs of width 2, or any other source padded to RGBA."""
        if source.kind == "uv":
            return source.transform_uvs(self._read_uvs(source.name))
        values = self._read_values(source)
        padded = np.zeros((*self.corners.shape, 4), np.float32)
        padded[..., 3] = 1
        padded[..., : 3 if values.shape[-1] == 1 else values.shape[-1]] = values
        return padded

    def _read_uvs(self, name: str) -> Array:
        layers = self._data.uv_layers
        if not layers:
            return np.zeros((*self.corners.shape, 2), np.float32)
        default = next((layer for layer in layers if layer.active_render), layers[0])
        return read_values(layers.get(name, default).uv, "vector", 2)[self.corners]

    def _read_values(self, source: CornerSource) -> Array:
        data = self._data
        match source.kind:
            case "attribute":
                return self._read_attribute(source.name)
            case "property":
                return np.array(self._read_property(source.name), np.float32).ravel()[:4]
            case "normal":
                return read_values(data.corner_normals, "vector", 3)[self.corners]
            case "island":
                return self._read_island_values()[self.triangles, None]
            case "generated":
                offsets = self.vertices - np.array(data.texspace_location)
                points = offsets / np.array(data.texspace_size) / 2 + 0.5
            case "position":
                frame_from_world = np.reshape(source.matrix or np.eye(4), (4, 4))
                matrix = frame_from_world @ np.array(self._instance.matrix_world)
                points = transform_points(matrix, self.vertices)
            case _:
                points = self.vertices
        return np.asarray(points[self.triangles])

    def _read_attribute(self, name: str) -> Array:
        attribute = self.find_attribute(name)
        domains = {"POINT": self.triangles, "CORNER": self.corners, "FACE": self.polygons[:, None]}
        if attribute is None or attribute.domain not in domains:
            return np.zeros(1)
        values = read_values(attribute.data, *_ATTRIBUTE_FIELDS[attribute.data_type])
        return np.asarray(values[domains[attribute.domain]])

    def _read_property(self, name: str) -> Any:
        source = self._instance.object.original
        builtins = {
            "location": self._instance.matrix_world.translation,
            "color": source.color,
            "alpha": source.color[3],
            "pass_index": source.pass_index,
            "random": _hash_to_unit(f"{get_block_name(source)} {self._instance.random_id}"),
        }
        value = builtins.get(name, source.get(name.strip('[]"'), 0))
        return 0 if isinstance(value, str) else value

    def _read_island_values(self) -> Array:
        """Return, for each vertex, a pseudo-random value of its connected component."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        edges = self.triangles.ravel(), self.triangles[:, [1, 2, 0]].ravel()
        adjacency = coo_array((np.ones(self.triangles.size), edges), (len(self.vertices),) * 2)
        island_count, islands = connected_components(adjacency, directed=False)
        return np.asarray(np.random.default_rng(0).random(island_count)[islands])
