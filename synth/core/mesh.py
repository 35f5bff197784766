"""A triangle mesh as plain arrays: the form in which every model file is cached."""

import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import numpy as np

from synth.core.colour import Rgb, srgb_to_linear
from synth.core.geometry import Array, Bools, Floats, Ints, compute_bounds, compute_box_corners
from synth.utils.cache import CachedFile
from synth.utils.filesystem import open_atomic_path

DEFAULT_RGB = (0.35, 0.35, 0.35)
DEFAULT_ROUGHNESS = 0.4
UV_ARRAYS = ("uvs", *(f"uvs_{index}" for index in range(1, 8)))
ATTRIBUTE_ARRAYS = tuple(f"attribute_{index}" for index in range(8))
# The width and fill value of each optional `(t, 3, width)` array. A material gives the numbered
# arrays their meaning on its own triangles.
CORNER_ARRAYS = (
    {"colours": (4, 1)} | dict.fromkeys(UV_ARRAYS, (2, 0)) | dict.fromkeys(ATTRIBUTE_ARRAYS, (4, 0))
)
ALPHA_COMPONENT = 3
_CORNER_INSET = 0.001  # a fraction of the distance to the triangle's centroid

Channel = Literal[
    "colour", "alpha", "roughness", "metal", "emission", "transmission", "normal", "height"
]
Wrap = Literal["REPEAT", "EXTEND", "MIRROR", "CLIP"]


@dataclass(frozen=True)
class TextureMap:
    """An image that multiplies one channel of a material, or perturbs its normal."""

    channel: Channel
    image: str  # the name of an array that holds an image file's bytes
    component: int | None = None  # the RGBA index of a scalar channel
    uv_array: str = "uvs"
    wrap: tuple[Wrap, Wrap] = ("REPEAT", "REPEAT")  # along U and V
    is_nearest: bool = False
    strength: float = 1.0  # of a normal or height map

    def sample(self, pixels: Array, uvs: Floats) -> Floats:
        """Interpolate 8-bit `(height, width, ...)` pixels at `(n, 2)` UVs, giving 0 to 1."""
        height, width = pixels.shape[:2]
        positions = np.nan_to_num(uvs) * (width, height) - 0.5
        origins = np.floor(positions + 0.5 * self.is_nearest).astype(np.int64)
        fractions = np.zeros_like(positions) if self.is_nearest else positions - origins
        values = np.zeros((len(uvs), *pixels.shape[2:]))
        for offset in np.ndindex(2, 2):
            columns, has_column = _wrap_indices(origins[:, 0] + offset[0], width, self.wrap[0])
            rows, has_row = _wrap_indices(origins[:, 1] + offset[1], height, self.wrap[1])
            weights = np.where(offset, fractions, 1 - fractions).prod(axis=1) * has_column * has_row
            values += (pixels[height - 1 - rows, columns].T * weights).T
        return np.asarray(values / 255)


def _wrap_indices(indices: Ints, size: int, wrap: Wrap) -> tuple[Ints, Bools]:
    """Return texel indices within `size`, and False for those that `wrap` clips."""
    if wrap == "REPEAT":
        indices = indices % size
    elif wrap == "MIRROR":
        indices = np.minimum(indices % (2 * size), (-1 - indices) % (2 * size))
    clamped = indices.clip(0, size - 1)
    return clamped, (clamped == indices) | (wrap != "CLIP")


def decode_texture(content: Array) -> Array:
    """Decode an image file's bytes to `(height, width, 4)` 8-bit RGBA."""
    from PIL import Image

    image: Image.Image = Image.open(BytesIO(content.tobytes()))
    if image.mode.startswith("I"):  # Pillow's conversion clips 16-bit greyscale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGBA"))


@dataclass(frozen=True)
class MeshMaterial:
    """A material as the model file gives it. Colours are linear, and maps multiply the factors.

    With a `node_tree`, that is what renders, and the other fields describe it without Blender.
    """

    rgb: Rgb = DEFAULT_RGB
    roughness: float = DEFAULT_ROUGHNESS
    metal: float = 0.0
    opacity: float = 1.0  # the alpha factor, which is independent of `transmission`
    vertex_colours: bool = False
    colourless: bool = False  # the file gives no colour, or only its exporter's default
    transmission: float = 0.0
    ior: float = 1.0  # of the transmissive volume; 1 is a thin wall, which does not refract
    emission: Rgb = (0.0, 0.0, 0.0)
    vertex_alpha: bool = False
    alpha_cutoff: float | None = None  # alpha is 0 below it, and 1 otherwise
    maps: tuple[TextureMap, ...] = ()
    # Inputs of the Principled BSDF that the calibrated shader lacks, such as "Coat Weight".
    principled_inputs: tuple[tuple[str, float | tuple[float, ...]], ...] = ()
    node_tree: str | None = None  # the name of an array that holds shader nodes as JSON
    node_inputs: tuple[str, ...] = ()  # the names of the images and corner arrays that it reads
    dropped_features: tuple[str, ...] = ()  # noun phrases: what the file defines but is not kept

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "MeshMaterial":
        fields = _restore_tuples(fields)
        return MeshMaterial(
            **fields | {"maps": tuple(TextureMap(**texture_map) for texture_map in fields["maps"])}
        )

    def get_map(self, channel: Channel) -> TextureMap | None:
        return next(
            (texture_map for texture_map in self.maps if texture_map.channel == channel), None
        )

    @property
    def texture(self) -> str | None:
        """The array name of the base colour's image."""
        colour_map = self.get_map("colour")
        return colour_map.image if colour_map else None

    @property
    def is_plain(self) -> bool:
        """Whether it is one colour that only reflects, as an exporter's default material is."""
        is_varying = self.maps or self.node_tree or self.vertex_colours
        return not (is_varying or self.principled_inputs or self.transmission or any(self.emission))

    @property
    def has_alpha_map(self) -> bool:
        """Whether alpha varies over the surface, by a texture or by vertex."""
        return self.vertex_alpha or self.get_map("alpha") is not None

    @property
    def corner_arrays(self) -> set[str]:
        """The names of the `CORNER_ARRAYS` that it reads."""
        names = {texture_map.uv_array for texture_map in self.maps} | set(self.node_inputs)
        if self.vertex_colours or self.vertex_alpha:
            names.add("colours")
        return names & CORNER_ARRAYS.keys()

    @property
    def resource_names(self) -> set[str]:
        """The names of the arrays that hold its images and its node tree."""
        names = {texture_map.image for texture_map in self.maps} | set(self.node_inputs)
        if self.node_tree:
            names.add(self.node_tree)
        return names - CORNER_ARRAYS.keys()


def _restore_tuples(value: Any) -> Any:
    """Return parsed JSON with a tuple in place of each list."""
    if isinstance(value, dict):
        return {key: _restore_tuples(item) for key, item in value.items()}
    return tuple(map(_restore_tuples, value)) if isinstance(value, list) else value


class Mesh(CachedFile):
    """A cached mesh. Each array is read when first used, as few callers need them all.

    The arrays are `vertices (v, 3)`, `normals (v, 3)`, `triangles (t, 3)`,
    the material indices `surface_of_triangle (t,)`, and the `CORNER_ARRAYS` and resources
    that its materials read.
    """

    @staticmethod
    def save(path: Path, arrays: dict[str, Array], materials: list[MeshMaterial]) -> None:
        materials_json = np.array(json.dumps([asdict(material) for material in materials]))
        with (
            open_atomic_path(path, durable=True) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            np.savez(file, surfaces=materials_json, **arrays)  # type: ignore[arg-type, unused-ignore]

    def read_array(self, name: str) -> Array:
        with np.load(self.path) as arrays:
            return np.asarray(arrays[name])

    @cached_property
    def vertices(self) -> Floats:
        return self.read_array("vertices")

    @cached_property
    def triangles(self) -> Ints:
        return self.read_array("triangles")

    @cached_property
    def materials(self) -> list[MeshMaterial]:
        materials_json = json.loads(self.read_array("surfaces").item())
        return [MeshMaterial.from_json(fields) for fields in materials_json]

    @cached_property
    def box_corners(self) -> Floats:
        """The `(8, 3)` corners of the axis-aligned box around the mesh."""
        return compute_box_corners(compute_bounds(self.vertices))

    def compute_triangle_rgb(self, override_rgb: Rgb | None = None) -> Floats:
        """Return `(t, 3)` linear colours, without textures. `override_rgb` replaces `rgb`."""
        material_indices = self.read_array("surface_of_triangle")
        colours = [override_rgb or material.rgb for material in self.materials]
        rgb = np.array(colours, np.float32)[material_indices]
        uses_colours = np.array([material.vertex_colours for material in self.materials])
        if (has_vertex_colours := uses_colours[material_indices]).any():
            rgb[has_vertex_colours] *= self.read_array("colours")[has_vertex_colours, 0, :3]
        return np.asarray(rgb)

    def sample_corners(self, texture_map: TextureMap, is_selected: Bools) -> Floats:
        """Return a colour map's `(n, 3, 3)` linear RGB at the selected triangles' corners."""
        uvs = self.read_array(texture_map.uv_array)[is_selected]
        # Inset, as a corner on the edge of a repeating image would blend with the opposite edge.
        uvs += (uvs.mean(axis=1, keepdims=True) - uvs) * _CORNER_INSET
        pixels = decode_texture(self.read_array(texture_map.image))[..., :3]
        srgb = replace(texture_map, is_nearest=True).sample(pixels, uvs.reshape(-1, 2))
        return srgb_to_linear(srgb).reshape(-1, 3, 3)

    @cached_property
    def _alpha_arrays(self) -> dict[str, Array]:
        """The inputs of `sample_opacity`: corner arrays and each alpha map's decoded component."""
        arrays = {"surface_of_triangle": self.read_array("surface_of_triangle")}
        if any(material.vertex_alpha for material in self.materials):
            arrays["vertex_alpha"] = self.read_array("colours")[..., ALPHA_COMPONENT].copy()
        alpha_maps = [
            texture_map for material in self.materials if (texture_map := material.get_map("alpha"))
        ]
        for name in {texture_map.uv_array for texture_map in alpha_maps}:
            arrays[name] = self.read_array(name)
        for image, component in {
            (texture_map.image, texture_map.component) for texture_map in alpha_maps
        }:
            pixels = decode_texture(self.read_array(image))
            arrays[f"{image}/{component}"] = pixels[..., component].copy()
        return arrays

    def sample_opacity(self, triangle_indices: Ints, barycentric_uv: Floats) -> Floats:
        """Return the file's `(n,)` alpha at ray hits, after its cutoff and without transmission.

        `barycentric_uv` is `(n, 2)`: the weights of each triangle's second and third vertices.
        """
        arrays = self._alpha_arrays
        material_indices = arrays["surface_of_triangle"][triangle_indices]
        weights = np.column_stack([1 - barycentric_uv.sum(axis=1), barycentric_uv])
        opacities = np.ones(len(material_indices))
        for material_index in np.unique(material_indices):
            material = self.materials[material_index]
            hits = np.flatnonzero(material_indices == material_index)
            triangles = triangle_indices[hits]
            alpha = np.full(len(hits), material.opacity, float)
            if material.vertex_alpha:
                alpha *= np.einsum("ij,ij->i", weights[hits], arrays["vertex_alpha"][triangles])
            if texture_map := material.get_map("alpha"):
                uvs = np.einsum(
                    "ij,ijk->ik", weights[hits], arrays[texture_map.uv_array][triangles]
                )
                alpha *= texture_map.sample(
                    arrays[f"{texture_map.image}/{texture_map.component}"], uvs
                )
            cutoff = material.alpha_cutoff
            opacities[hits] = alpha if cutoff is None else alpha >= cutoff
        return opacities.clip(0, 1)
