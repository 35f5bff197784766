"""Writes small glTF files: plain, or compressed by the reference encoders."""

import json
import struct
from base64 import b64decode

import DracoPy
import meshopt
import numpy as np

_COMPONENT_TYPES = {"i1": 5120, "u1": 5121, "i2": 5122, "u2": 5123, "u4": 5125, "f4": 5126}
_ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
# 8 x 8 pixels, (200, 40, 40) above (20, 60, 220), from the Basis Universal 2.50 encoder.
KTX2_IMAGES = {
    "uastc": b64decode(
        "q0tUWCAyMLsNChoKAAAAAAEAAAAIAAAACAAAAAAAAAAAAAAAAQAAAAEAAAACAAAAaAAAACwAAACUAAAAJAAAAAAA"
        "AAAAAAAAAAAAAAAAAAC4AAAAAAAAACMAAAAAAAAAQAAAAAAAAAAsAAAAAAAAAAIAKACmAQIAAwMAABAAAAAAAAAA"
        "AAB/AAAAAAAAAAAA/////x8AAABLVFh3cml0ZXIAQmFzaXMgVW5pdmVyc2FsIDIuNTAAACi1L/0gQNUAAIAXGQXl"
        "P8jGAJeCh/u/MMsDAwAA5JkoEIAL"
    ),
    "etc1s": b64decode(
        "q0tUWCAyMLsNChoKAAAAAAEAAAAIAAAACAAAAAAAAAAAAAAAAQAAAAEAAAABAAAAaAAAACwAAACUAAAAJAAAALgA"
        "AAAAAAAAjAAAAAAAAABEAQAAAAAAAAIAAAAAAAAAAAAAAAAAAAAsAAAAAAAAAAIAKACjAQIAAwMAAAgAAAAAAAAA"
        "AAA/AAAAAAAAAAAA/////x8AAABLVFh3cml0ZXIAQmFzaXMgVW5pdmVyc2FsIDIuNTAAAAIAAgAvAAAACQAAACwA"
        "AAAAAAAAAAAAAAAAAAACAAAAAAAAAAAAAAAewJQAAAAAAACyQqQBTAkAAAAAAEEHjBYWgBkAAAAAAADkGQBTAAQA"
        "AAAAyBBWAQQAAACoqqqqAjTARAAAAAAAABJFAJgAEAAAAABAHAEmBAgAAACAIHJKAcAEAAAAAAAAAggAoAE="
    ),
}


class GltfWriter:
    def __init__(self):
        self.binary = b""
        self.document = {"asset": {"version": "2.0"}, "bufferViews": [], "accessors": []}

    def append(self, kind, entry):
        self.document.setdefault(kind, []).append(entry)
        return len(self.document[kind]) - 1

    def require_extension(self, name):
        for kind in ("extensionsUsed", "extensionsRequired"):
            self.document[kind] = sorted({*self.document.get(kind, []), name})

    def add_bytes(self, content):
        location = {"buffer": 0, "byteOffset": len(self.binary), "byteLength": len(content)}
        self.binary += content + bytes(-len(content) % 4)
        return location

    def add_view(self, content):
        return self.append("bufferViews", self.add_bytes(content))

    def describe_accessor(self, dtype, count, width, **fields):
        component_type = _COMPONENT_TYPES[np.dtype(dtype).str[1:]]
        accessor = {"componentType": component_type, "count": count, "type": _ACCESSOR_TYPES[width]}
        return self.append("accessors", accessor | fields)

    def add_accessor(self, values, dtype="f4", **fields):
        values = np.asarray(values, dtype).reshape(len(values), -1)
        view = self.add_view(values.tobytes())
        return self.describe_accessor(dtype, *values.shape, bufferView=view, **fields)

    def add_meshopt_view(self, extension, rows, mode="ATTRIBUTES", filter_name="NONE"):
        """Return a view of a fallback buffer that holds no data, as gltfpack writes it."""
        self.require_extension(extension)
        stride = rows.nbytes // len(rows)
        encoded = meshopt.encode_gltf_buffer(rows, mode, int(extension.startswith("KHR")))
        codec = {"byteStride": stride, "count": len(rows), "mode": mode, "filter": filter_name}
        view = {"buffer": 1, "byteLength": rows.nbytes}
        if mode == "ATTRIBUTES":
            view["byteStride"] = stride
        extensions = {extension: self.add_bytes(encoded) | codec}
        return self.append("bufferViews", view | {"extensions": extensions})

    def add_plain_primitive(self, faces, attributes):
        return {
            "attributes": {name: self.add_accessor(values) for name, values in attributes.items()},
            "indices": self.add_accessor(np.ravel(faces), "u4"),
        }

    def add_draco_primitive(self, faces, attributes):
        self.require_extension("KHR_draco_mesh_compression")
        encoded = DracoPy.encode(
            attributes["POSITION"],
            faces,
            quantization_bits=14,
            compression_level=7,
            normals=attributes["NORMAL"],
            tex_coord=attributes["TEXCOORD_0"],
            colors=np.rint(attributes["COLOR_0"] * 255).astype(np.uint8),
        )
        mesh = DracoPy.decode(encoded)
        accessors, unique_ids = {}, {}
        for draco_type, name in enumerate(("POSITION", "NORMAL", "COLOR_0", "TEXCOORD_0")):
            attribute = mesh.get_attribute_by_type(draco_type)
            values, unique_ids[name] = attribute["data"], attribute["unique_id"]
            accessors[name] = self.describe_accessor(
                values.dtype, *values.shape, normalized=name == "COLOR_0"
            )
        codec = {"bufferView": self.add_view(encoded), "attributes": unique_ids}
        return {
            "attributes": accessors,
            "indices": self.describe_accessor("u4", faces.size, 1),
            "extensions": {"KHR_draco_mesh_compression": codec},
        }

    def add_meshopt_primitive(self, faces, attributes, extension):
        """Uses every vertex filter that `extension` allows, and KHR_mesh_quantization."""
        self.require_extension("KHR_mesh_quantization")
        count = len(attributes["POSITION"])

        def add_attribute(rows, filter_name, dtype, width):
            view = self.add_meshopt_view(extension, rows, filter_name=filter_name)
            is_normalised = dtype != "f4"
            return self.describe_accessor(
                dtype, count, width, bufferView=view, normalized=is_normalised
            )

        positions = meshopt.encode_filter_exp(attributes["POSITION"], 16)
        normals = meshopt.encode_filter_oct(np.c_[attributes["NORMAL"], np.ones(count)], 8, 14)
        uvs = np.rint(attributes["TEXCOORD_0"] * 65535).astype(np.uint16)
        colours = np.rint(attributes["COLOR_0"] * 255).astype(np.uint8), "NONE", "u1"
        if extension.startswith("KHR"):
            colours = meshopt.encode_filter_color(attributes["COLOR_0"], 8, 14), "COLOR", "u2"
        index_view = self.add_meshopt_view(extension, faces.ravel().astype(np.uint32), "TRIANGLES")
        return {
            "attributes": {
                "POSITION": add_attribute(positions, "EXPONENTIAL", "f4", 3),
                "NORMAL": add_attribute(normals, "OCTAHEDRAL", "i2", 3),
                "TEXCOORD_0": add_attribute(uvs, "NONE", "u2", 2),
                "COLOR_0": add_attribute(*colours, 4),
            },
            "indices": self.describe_accessor("u4", faces.size, 1, bufferView=index_view),
        }

    def add_mesh_node(self, primitive, **node):
        return self.append(
            "nodes", {"mesh": self.append("meshes", {"primitives": [primitive]})} | node
        )

    def add_textured_material(self, texture):
        texture_info = {"index": self.append("textures", texture)}
        pbr = {"baseColorTexture": texture_info, "metallicFactor": 0.25, "roughnessFactor": 0.75}
        return self.append("materials", {"pbrMetallicRoughness": pbr})

    def to_glb(self):
        buffers = [{"byteLength": len(self.binary)}]
        if any(view["buffer"] for view in self.document["bufferViews"]):
            fallback = {"EXT_meshopt_compression": {"fallback": True}}
            buffers.append({"byteLength": 2**20, "uri": "absent.bin", "extensions": fallback})
        text = json.dumps(self.document | {"buffers": buffers}).encode()
        text += b" " * (-len(text) % 4)
        chunks = struct.pack("<I4s", len(text), b"JSON") + text
        chunks += struct.pack("<I4s", len(self.binary), b"BIN\0") + self.binary
        return struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks
