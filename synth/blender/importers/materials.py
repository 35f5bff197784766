"""The material table of a model file, and the material helpers that importers share."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np

from synth.blender.protocol import ImportRequest
from synth.core.assembly import Shape, compute_area_vectors
from synth.core.colour import is_exporter_default, srgb_to_linear, to_rgb_tuple
from synth.core.geometry import Array, Floats, Vector, compute_bounds
from synth.core.mesh import (
    ALPHA_COMPONENT,
    ATTRIBUTE_ARRAYS,
    UV_ARRAYS,
    Channel,
    MeshMaterial,
    TextureMap,
    decode_texture,
)
from synth.utils.asset_paths import decode_text, get_reference_name, resolve_asset_path

WHITE = (1.0, 1.0, 1.0)
COLOURLESS_MATERIAL = MeshMaterial(colourless=True)
VERTEX_COLOUR_MATERIAL = MeshMaterial(WHITE, vertex_colours=True)
_BLENDER_IMAGE_FORMATS = ("PNG", "JPEG", "MPO", "TIFF", "WEBP")
_FACTOR_FIELDS = {"alpha": "opacity"} | {
    channel: channel for channel in ("roughness", "metal", "transmission")
}
_IMPORTERS_WITHOUT_ALPHA_MODE = ("obj", "dae", "fbx", "ply")
_MAX_TRANSPARENT_FRACTION = 0.99  # above it, the exporter left the alpha channel unset
_MAX_GREY_CHROMA = 8  # of 255: JPEG compression tints a greyscale image a little
# The U and V axes for each dominant axis of a face's normal. Side faces show the image upright.
_PROJECTION_AXES = np.array([[1, 2], [0, 2], [0, 1]])
_U_SIGNS = np.array([1, -1, 1])  # as seen from the positive end of that axis


def sanitise_opacity(alpha: float) -> float:
    """Return `alpha` with 0 read as 1, as some exporters write 0 for opaque parts."""
    return round(float(alpha if 0.004 < alpha < 1 else 1), 4)


def enable_vertex_colours(material: MeshMaterial) -> MeshMaterial:
    """Return `material` with vertex colours, which tint its colour or replace a default one."""
    has_default_colour = material.colourless or is_exporter_default(material.rgb)
    rgb = WHITE if has_default_colour else material.rgb
    return replace(material, rgb=rgb, vertex_colours=True, colourless=False)


def create_srgb_material(srgb: Vector, alpha: float = 1.0) -> MeshMaterial:
    return MeshMaterial(
        to_rgb_tuple(srgb_to_linear(np.clip(srgb, 0, 1))), opacity=sanitise_opacity(alpha)
    )


def decode_vertex_colours(srgb: Array) -> Array:
    """Convert `(..., 3)` sRGB from 0 to 1 to linear RGBA. Alpha is 1, as files often leave it 0."""
    colours = np.ones((*srgb.shape[:-1], 4), np.float32)
    colours[..., :3] = srgb_to_linear(srgb.clip(0, 1))
    return colours


def get_block_name(block: Any) -> str:
    """Return a Blender data-block's name, which may not be valid UTF-8."""
    return decode_text(block.path_resolve("name", False).as_bytes())


@dataclass(frozen=True)
class CornerSource:
    """Per-corner data of the source mesh that a material reads."""

    kind: Literal[
        "uv", "attribute", "generated", "object", "position", "normal", "island", "property"
    ]
    name: str = ""  # of a UV layer, an attribute or an object's property; "" is the default layer
    matrix: tuple[float, ...] = ()  # row-major: 2x3 for "uv", and 4x4 for "position"

    @staticmethod
    def from_uv_layer(name: str = "", matrix: Floats | None = None) -> "CornerSource":
        """Return the source of UV layer `name`, transformed by a 2x3 or 3x3 affine `matrix`."""
        affine = np.eye(3) if matrix is None else matrix
        return CornerSource("uv", name, tuple(affine[:2].ravel().tolist()))

    def transform_uvs(self, uvs: Array) -> Array:
        affine = np.reshape(self.matrix, (2, 3))
        return np.asarray(uvs @ affine[:, :2].T + affine[:, 2], np.float32)


class MaterialTable:
    """Indexes the distinct materials of one model file, and stores their textures."""

    def __init__(self, request: ImportRequest) -> None:
        self.textures: dict[str, Array] = {}  # images and node trees, by array name
        self.texture_names: set[str] = set()
        self.missing_textures: set[str] = set()
        self.request = request
        self._indices: dict[MeshMaterial, int] = {}
        self._pixel_cache: dict[str, Array] = {}

    def add_material(self, material: MeshMaterial) -> int:
        return self._indices.setdefault(material, len(self._indices))

    def assign_material(self, shape: Shape, material: MeshMaterial) -> Shape:
        """Return `shape` with `material` on every triangle."""
        indices = np.full(len(shape["triangles"]), self.add_material(material), np.int32)
        return shape | {"surface_of_triangle": indices}

    def finalise_materials(self, shapes: list[Shape]) -> list[MeshMaterial]:
        """Return the materials by index, with exporters' default colours marked as colourless."""
        materials = list(self._indices)
        if self.request.importer in _IMPORTERS_WITHOUT_ALPHA_MODE:
            materials = [self.add_implicit_cutout(material) for material in materials]
        return [
            replace(material, colourless=True)
            if material.is_plain and is_exporter_default(material.rgb)
            else material
            for material in _fold_uniform_vertex_colours(materials, shapes)
        ]

    def add_implicit_cutout(self, material: MeshMaterial) -> MeshMaterial:
        """Return `material` with its colour texture's transparent texels, if any, cut out."""
        colour_map = material.get_map("colour")
        if not colour_map or material.has_alpha_map or material.node_tree:
            return material
        from PIL import Image

        # The header rules out most images without decoding them.
        if not Image.open(BytesIO(self.textures[colour_map.image].tobytes())).has_transparency_data:
            return material
        transparent_fraction = (self.get_pixels(colour_map.image)[..., 3] < 128).mean()
        if not 0 < transparent_fraction <= _MAX_TRANSPARENT_FRACTION:
            return material
        alpha_map = replace(colour_map, channel="alpha", component=ALPHA_COMPONENT)
        cutoff = 0.5 if material.opacity == 1 else None  # a cutoff would discard the factor
        return replace(material, maps=(*material.maps, alpha_map), alpha_cutoff=cutoff)

    def add_resource(self, content: bytes) -> str:
        """Store an image file or a node tree, and return its array name."""
        name = _get_resource_name(content)
        self.textures[name] = np.frombuffer(content, np.uint8)
        return name

    def add_pixels(self, pixels: Array) -> str:
        """Store 8-bit pixels as a PNG image, and return its array name."""
        return self.add_resource(encode_png(pixels))

    def read_image(self, reference: str, content: bytes | None) -> tuple[str, bytes]:
        """Return an image's file name and bytes, which are empty if the file is missing."""
        if content is None and (path := resolve_asset_path(self.request.path, reference)):
            return path.name, path.read_bytes()
        return get_reference_name(reference), content or b""

    def add_image(
        self, reference: str, content: bytes | None = None, *, is_required: bool = True
    ) -> str | None:
        """Store the image `content`, or else the file `reference`, and return its array name.

        Returns None if it is missing or corrupt, which stops a render if `is_required`.
        """
        name, content = self.read_image(reference, content)
        if _get_resource_name(content) not in self.textures:
            content = _convert_image(content)
        if content is None:
            if is_required:
                self.missing_textures.add(name)
            return None
        self.texture_names.add(name)
        return self.add_resource(content)

    def get_pixels(self, image: str) -> Array:
        """Return a stored image as 8-bit RGBA. The latest is cached, as maps share images."""
        if image not in self._pixel_cache:
            self._pixel_cache = {image: decode_texture(self.textures[image])}
        return self._pixel_cache[image]

    def create_textured_material(
        self, reference: str, content: bytes | None = None
    ) -> MeshMaterial:
        """Return a material with a colour texture, or a colourless one if the image is missing."""
        image = self.add_image(reference, content)
        return (
            MeshMaterial(WHITE, maps=(TextureMap("colour", image),))
            if image
            else COLOURLESS_MATERIAL
        )


def _fold_uniform_vertex_colours(
    materials: list[MeshMaterial], shapes: list[Shape]
) -> list[MeshMaterial]:
    """Return `materials` with vertex colours that do not vary multiplied into the base colour."""
    indices = [index for index, material in enumerate(materials) if material.vertex_colours]
    if not indices:
        return materials
    min_rgb = np.full((len(materials), 3), np.inf)
    max_rgb = np.zeros((len(materials), 3))
    for shape in (shape for shape in shapes if "colours" in shape):
        for index in np.intersect1d(shape["surface_of_triangle"], indices):
            channels = shape["colours"][shape["surface_of_triangle"] == index].reshape(-1, 4).T[:3]
            min_rgb[index] = np.minimum(min_rgb[index], [channel.min() for channel in channels])
            max_rgb[index] = np.maximum(max_rgb[index], [channel.max() for channel in channels])
    folded = list(materials)
    for index in indices:
        if (min_rgb[index] >= max_rgb[index]).all():
            rgb = to_rgb_tuple(min_rgb[index].clip(0, 1) * materials[index].rgb)
            uniform = replace(materials[index], rgb=rgb, vertex_colours=False)
            folded[index] = replace(uniform, colourless=rgb == WHITE and uniform.is_plain)
    return folded


def _get_resource_name(content: bytes) -> str:
    return f"texture_{hashlib.sha256(content).hexdigest()[:16]}"


def encode_png(pixels: Array) -> bytes:
    from PIL import Image

    Image.fromarray(pixels).save(png := BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def _convert_image(content: bytes) -> bytes | None:
    """Return an image file in a format that both Blender and Pillow read, or None if corrupt."""
    from PIL import Image

    try:
        (image := Image.open(BytesIO(content))).load()
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None
    if image.format in _BLENDER_IMAGE_FORMATS:
        return content
    return encode_png(decode_texture(np.frombuffer(content, np.uint8)))


class MeshMaterialBuilder:
    """Accumulates one material, and the sources of the corner arrays that it reads."""

    def __init__(self, table: MaterialTable, material: MeshMaterial) -> None:
        self.table = table
        self.material = material
        self.sources: dict[str, CornerSource] = {}  # by the name of the corner array
        self.needs_alpha_bake = False  # its alpha depends on the node tree

    def update(self, **fields: Any) -> None:
        self.material = replace(self.material, **fields)

    def drop_feature(self, feature: str) -> None:
        self.update(dropped_features=tuple(sorted({*self.material.dropped_features, feature})))

    def allocate_array(self, source: CornerSource) -> str:
        """Return the name of the corner array that will hold `source`."""
        # The last UV array is reserved for a baked alpha mask.
        names = UV_ARRAYS[:-1] if source.kind == "uv" else ATTRIBUTE_ARRAYS
        for name in names:
            if self.sources.setdefault(name, source) == source:
                return name
        self.drop_feature(
            f"texture coordinates and attributes after a material's first {len(names)}"
        )
        return names[0]

    def load_image(self, channel: str, reference: str, content: bytes | None = None) -> str | None:
        """Return the image's array name. Only a missing base colour stops a render."""
        image = self.table.add_image(reference, content, is_required=channel == "colour")
        if image is None and channel == "colour":
            self.update(rgb=COLOURLESS_MATERIAL.rgb, colourless=True)
        elif image is None:
            self.drop_feature(
                f"the {channel} map {get_reference_name(reference)} (missing or corrupt)"
            )
        return image

    def add_map(
        self,
        texture_map: TextureMap,
        source: CornerSource,
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        """Add a map whose UVs come from `source`, after the channel's factor is set.

        A uniform scalar map is folded into the factor. `convert` remaps its values, from 0 to 1.
        """
        if field := _FACTOR_FIELDS.get(texture_map.channel):
            values = self.table.get_pixels(texture_map.image)[..., texture_map.component]
            if convert:
                levels = np.rint(convert(np.arange(256) / 255).clip(0, 1) * 255)
                values = levels.astype(np.uint8)[values]
                texture_map = replace(texture_map, image=self.table.add_pixels(values), component=0)
            if values.min() == values.max() and "CLIP" not in texture_map.wrap:
                factor = getattr(self.material, field) * int(values.max()) / 255
                self.update(**{field: round(factor, 4)})
                return
        texture_map = replace(texture_map, uv_array=self.allocate_array(source))
        self.update(maps=(*self.material.maps, texture_map))

    def find_mask_component(self, image: str) -> int:
        """Return a mask's component, for formats that do not specify it: alpha if used, or red."""
        return ALPHA_COMPONENT if self.table.get_pixels(image)[..., 3].min() < 255 else 0

    def find_bump_channel(self, image: str) -> Channel:
        """Classify `image` as a height or normal map, for formats that use one key for both."""
        chroma = np.ptp(self.table.get_pixels(image)[::4, ::4, :3], axis=-1)
        return "height" if chroma.max() <= _MAX_GREY_CHROMA else "normal"


def compute_box_uvs(shape: Shape) -> Floats:
    """Return `(t, 3, 2)` UVs that put the whole image on each side of the bounding box."""
    low, high = compute_bounds(shape["vertices"])
    points = ((shape["vertices"] - low) / np.maximum(high - low, 1e-30))[shape["triangles"]]
    normals = compute_area_vectors(shape["vertices"].astype(float), shape["triangles"])
    axes = abs(normals).argmax(axis=1)
    uvs = np.take_along_axis(points, _PROJECTION_AXES[axes, None], axis=2)
    is_mirrored = normals[np.arange(len(axes)), axes] * _U_SIGNS[axes] < 0
    uvs[is_mirrored, :, 0] = 1 - uvs[is_mirrored, :, 0]
    return uvs.astype(np.float32)


def apply_default_texture(
    path: Path, table: MaterialTable, shapes: Sequence[Shape], materials: list[MeshMaterial]
) -> list[MeshMaterial]:
    """Give colourless `materials` the image at `path`. Adds UVs to the `shapes` that have none."""
    is_colourless = np.array([material.colourless for material in materials])
    if not is_colourless.any():
        return materials
    textured = table.create_textured_material(
        path.name, path.read_bytes() if path.is_file() else b""
    )
    if not textured.texture:
        return materials
    for shape in shapes:
        is_target = is_colourless[shape["surface_of_triangle"]]
        uvs = shape.setdefault("uvs", np.zeros((len(is_target), 3, 2), np.float32))
        if is_target.any() and not np.ptp(uvs[is_target].reshape(-1, 2), axis=0).any():
            uvs[is_target] = compute_box_uvs(shape)[is_target]
    return [
        table.add_implicit_cutout(
            replace(material, rgb=textured.rgb, maps=textured.maps, colourless=False)
        )
        if material.colourless
        else material
        for material in materials
    ]
