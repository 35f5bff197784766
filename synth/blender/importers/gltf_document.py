"""The binary data of a glTF file: accessors and images, after Draco, meshopt or KTX2 decoding.

Khronos' parser, which Blender ships, reads the container. The bpy wheels lack its decoders.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from io_scene_gltf2.io.imp.gltf2_io_binary import BinaryData
from io_scene_gltf2.io.imp.gltf2_io_gltf import glTFImporter

from synth.blender.importers.materials import encode_png
from synth.core.geometry import Array
from synth.utils.asset_paths import get_reference_name, resolve_asset_path
from synth.utils.errors import SynthError

AttributeReader = Callable[[str], Array | None]
INDICES = "indices"  # the name under which an `AttributeReader` gives a primitive's indices
DRACO_EXTENSION = "KHR_draco_mesh_compression"

_MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
_MAX_DECODED_BYTES = 2 * 2**30
_KTX2_SIGNATURE = b"\xabKTX 20\xbb"
_NORMALISED_MAXIMA = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}  # by component type


def get_extension(owner: Any, name: str) -> dict[str, Any]:
    return dict((owner.extensions or {}).get(name, {}))


def _transcode_ktx2(name: str, content: bytes) -> bytes:
    """Return the first mipmap level of a Basis Universal texture as a PNG file."""
    import opengl_basisu

    try:
        pixels = opengl_basisu.open(content).transcode(opengl_basisu.Target.RGBA8).data
    except opengl_basisu.BasisuError as error:
        raise SynthError(
            f"has a KTX2 texture, {get_reference_name(name)}, that cannot be decoded ({error}). "
            "Export it with ETC1S, UASTC, PNG or JPEG textures."
        ) from None
    return encode_png(pixels)


class GltfDocument:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._parser = glTFImporter(str(path), {"import_user_extensions": []})
        self._parser.read()
        self._parser.checks()
        self.data = self._parser.data
        self._images: dict[int, tuple[str, bytes | None]] = {}
        for index, buffer in enumerate(self.data.buffers or []):
            is_external = buffer.uri and not buffer.uri.startswith("data:")
            if is_external and (buffer_path := resolve_asset_path(path, buffer.uri)):
                self._parser.buffers[index] = memoryview(buffer_path.read_bytes())
        self._decode_meshopt_views()

    def _decode_meshopt_views(self) -> None:
        """Point each compressed buffer view at a new buffer that holds its decoded bytes."""
        decoded_bytes = 0
        for index, view in enumerate(self.data.buffer_views or []):
            codecs = (get_extension(view, name) for name in _MESHOPT_EXTENSIONS)
            if not (codec := next(filter(None, codecs), None)):
                continue
            from meshopt import decode_gltf_buffer

            decoded_bytes += codec["count"] * codec["byteStride"]
            if decoded_bytes > _MAX_DECODED_BYTES:
                raise SynthError("decompresses to over the limit of 2 GB. Export a coarser mesh.")
            encoded = BinaryData.get_buffer_slice(
                self._parser, codec["buffer"], codec.get("byteOffset", 0), codec["byteLength"]
            )
            decoded = decode_gltf_buffer(
                encoded, codec["count"], codec["byteStride"], codec["mode"], codec.get("filter")
            )
            view.buffer = len(self.data.buffers) + index
            view.byte_offset = 0
            view.extensions = None
            self._parser.buffers[view.buffer] = memoryview(decoded.tobytes())

    def read_accessor(self, index: int) -> Array:
        """Return `(count, components)` values, with normalised integers as floats."""
        return np.asarray(BinaryData.decode_accessor(self._parser, index))

    def _decode_draco(self, primitive: Any) -> dict[str, Array]:
        """Return the indices and attributes that a primitive stores with Draco, if any."""
        if not (codec := get_extension(primitive, DRACO_EXTENSION)):
            return {}
        import DracoPy

        mesh = DracoPy.decode(bytes(BinaryData.get_buffer_view(self._parser, codec["bufferView"])))
        arrays = {INDICES: np.asarray(mesh.faces)}
        for name, unique_id in codec["attributes"].items():
            values = mesh.get_attribute_by_unique_id(unique_id)["data"]
            accessor = self.data.accessors[primitive.attributes[name]]
            if accessor.normalized and values.dtype.kind != "f":
                values = np.maximum(values / _NORMALISED_MAXIMA[accessor.component_type], -1)
            arrays[name] = values
        return arrays

    def open_primitive(self, primitive: Any) -> AttributeReader:
        """Return a reader of a primitive's attributes, which gives None for an absent one."""
        decoded = self._decode_draco(primitive)
        accessors = primitive.attributes | {INDICES: primitive.indices}

        def read_attribute(name: str) -> Array | None:
            if name in decoded or accessors.get(name) is None:
                return decoded.get(name)
            return self.read_accessor(accessors[name])

        return read_attribute

    def read_texture(self, texture_index: int) -> tuple[str, bytes | None]:
        """Return a texture's name and image bytes, or the URI of its image file and None."""
        texture = self.data.textures[texture_index]
        sources = (
            get_extension(texture, "EXT_texture_webp").get("source"),
            texture.source,
            get_extension(texture, "KHR_texture_basisu").get("source"),
        )
        image_index = next((source for source in sources if source is not None), None)
        if image_index is None:
            return f"texture {texture_index}", b""
        if image_index not in self._images:
            self._images[image_index] = self._read_image(image_index)
        return self._images[image_index]

    def _read_image(self, index: int) -> tuple[str, bytes | None]:
        image = self.data.images[index]
        if not image.uri or image.uri.startswith("data:"):
            name = image.name or f"image {index}"
            content = bytes(BinaryData.get_image_data(self._parser, index))
        elif path := resolve_asset_path(self._path, image.uri):
            name, content = path.name, path.read_bytes()
        else:
            return image.uri, None
        if content.startswith(_KTX2_SIGNATURE):
            content = _transcode_ktx2(name, content)
        return name, content
