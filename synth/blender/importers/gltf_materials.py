"""Converts glTF materials, with the texture coordinates and vertex colours that they read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    WHITE,
    CornerSource,
    MaterialTable,
    MeshMaterialBuilder,
    enable_vertex_colours,
)
from synth.core.assembly import Shape
from synth.core.colour import to_rgb_tuple
from synth.core.geometry import Array
from synth.core.mesh import ALPHA_COMPONENT, Channel, MeshMaterial, TextureMap, Wrap

_WRAPS: dict[int | None, Wrap] = {33071: "EXTEND", 33648: "MIRROR"}
_NEAREST = 9728
_FLIP_V = np.array([[1, 0, 0], [0, -1, 1], [0, 0, 1]])  # glTF's images start at the top
_EXTENSION_PREFIX = "KHR_materials_"
# The extensions that are read, and those that do not change the default appearance.
_SUPPORTED_EXTENSIONS = {"pbrSpecularGlossiness", "transmission", "volume", "ior", "variants"}
_SUPPORTED_EXTENSIONS |= {"emissive_strength", "clearcoat", "sheen", "specular"}
_MAX_METAL_DIFFUSE = 0.05
_MIN_METAL_SPECULAR = 0.2


def _omit_none(fields: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (fields or {}).items() if value is not None}


class GltfMaterials:
    """Converts each material of a document once, when a primitive first uses it."""

    def __init__(
        self,
        document: Any,
        table: MaterialTable,
        read_image: Callable[[int], tuple[str, bytes | None]],
    ) -> None:
        """`read_image` gives a texture's URI and None, or else its name and embedded bytes."""
        self._document = document
        self._table = table
        self._read_image = read_image
        self._builders: dict[int | None, MeshMaterialBuilder] = {
            None: MeshMaterialBuilder(table, COLOURLESS_MATERIAL)
        }

    def assign_material(
        self,
        shape: Shape,
        material_index: int | None,
        read_attribute: Callable[[str], Array | None],
    ) -> Shape:
        """Return a primitive's `shape` with its material and corner arrays.

        `read_attribute` gives per-vertex values by glTF name, or None if the primitive lacks them.
        """
        if material_index not in self._builders:
            self._builders[material_index] = self._convert_material(
                self._document.materials[material_index]
            )
        builder = self._builders[material_index]
        material = builder.material
        triangles = shape["triangles"]
        arrays = {}
        has_vertex_alpha = False
        if (colours := read_attribute("COLOR_0")) is not None:
            arrays["colours"] = np.ones((len(triangles), 3, 4), np.float32)
            arrays["colours"][..., : colours.shape[1]] = colours[triangles]
            has_vertex_alpha = bool(arrays["colours"][..., ALPHA_COMPONENT].min() < 1)
            material = enable_vertex_colours(material)
        if material.vertex_alpha and not has_vertex_alpha:
            material = replace(material, vertex_alpha=False)
        for name, source in builder.sources.items():
            uvs = read_attribute(source.name)
            if uvs is None:
                uvs = np.zeros((len(shape["vertices"]), 2))
            arrays[name] = source.transform_uvs(uvs)[triangles]
        return self._table.assign_material(shape | arrays, material)

    def _add_map(
        self,
        builder: MeshMaterialBuilder,
        channel: Channel,
        texture_info: dict[str, Any] | None,
        component: int | None = None,
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        if not (texture_info := _omit_none(texture_info)):
            return
        if not (image := builder.load_image(channel, *self._read_image(texture_info["index"]))):
            return
        texture_map = TextureMap(channel, image, component, strength=texture_info.get("scale", 1))
        if (sampler_index := self._document.textures[texture_info["index"]].sampler) is not None:
            sampler = self._document.samplers[sampler_index]
            wrap = _WRAPS.get(sampler.wrap_s, "REPEAT"), _WRAPS.get(sampler.wrap_t, "REPEAT")
            texture_map = replace(texture_map, wrap=wrap, is_nearest=sampler.mag_filter == _NEAREST)
        transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
        cos, sin = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
        matrix = np.eye(3)
        matrix[:2, :2] = np.array([[cos, sin], [-sin, cos]]) * transform.get("scale", 1)
        matrix[:2, 2] = transform.get("offset", 0)
        layer = f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}"
        builder.add_map(texture_map, CornerSource.from_uv_layer(layer, _FLIP_V @ matrix), convert)

    def _convert_material(self, gltf_material: Any) -> MeshMaterialBuilder:
        material = _omit_none(gltf_material.to_dict())
        extensions = {
            name.removeprefix(_EXTENSION_PREFIX): fields
            for name, fields in material.get("extensions", {}).items()
            if name.startswith(_EXTENSION_PREFIX)
        }
        pbr = _omit_none(material.get("pbrMetallicRoughness"))
        legacy = extensions.get("pbrSpecularGlossiness", {})
        factor = pbr.get("baseColorFactor") or legacy.get("diffuseFactor")
        texture = pbr.get("baseColorTexture") or legacy.get("diffuseTexture")
        *rgb, alpha = factor or (1, 1, 1, 1)
        builder = MeshMaterialBuilder(self._table, MeshMaterial(to_rgb_tuple(rgb)))
        self._add_map(builder, "colour", texture)

        if (alpha_mode := material.get("alphaMode", "OPAQUE")) != "OPAQUE":
            cutoff = material.get("alphaCutoff", 0.5) if alpha_mode == "MASK" else None
            builder.update(opacity=round(alpha, 4), vertex_alpha=True, alpha_cutoff=cutoff)
            if builder.material.texture:
                self._add_map(builder, "alpha", texture, ALPHA_COMPONENT)

        metal, roughness = pbr.get("metallicFactor", 1), pbr.get("roughnessFactor", 1)
        # 1 and 1 are glTF's defaults, which a CAD exporter leaves on any part.
        has_metal_roughness = "metallicRoughnessTexture" in pbr or not metal == roughness == 1
        if has_metal_roughness:
            builder.update(metal=round(metal, 4), roughness=round(roughness, 4))
            self._add_map(builder, "roughness", pbr.get("metallicRoughnessTexture"), 1)
            self._add_map(builder, "metal", pbr.get("metallicRoughnessTexture"), 2)
        elif legacy:
            self._convert_specular_glossiness(builder, legacy)
        self._add_map(builder, "normal", material.get("normalTexture"))

        if any(emission := material.get("emissiveFactor", ())):
            strength = extensions.get("emissive_strength", {}).get("emissiveStrength", 1)
            builder.update(emission=to_rgb_tuple(np.multiply(emission, strength)))
            self._add_map(builder, "emission", material.get("emissiveTexture"))
            if "emissiveTexture" in material and not builder.material.get_map("emission"):
                builder.update(emission=COLOURLESS_MATERIAL.emission)

        if transmission := extensions.get("transmission", {}).get("transmissionFactor"):
            builder.update(transmission=transmission)
            if not has_metal_roughness:
                builder.update(roughness=0.0)
            if extensions.get("volume", {}).get("thicknessFactor"):
                builder.update(ior=extensions.get("ior", {}).get("ior", 1.5))
            texture_info = extensions["transmission"].get("transmissionTexture")
            self._add_map(builder, "transmission", texture_info, 0)

        _convert_layers(builder, extensions)
        _drop_unsupported(builder, material, extensions)
        if builder.material.is_plain and not (has_metal_roughness or factor or texture):
            builder.update(colourless=builder.material.rgb == WHITE)
        return builder

    def _convert_specular_glossiness(
        self, builder: MeshMaterialBuilder, legacy: dict[str, Any]
    ) -> None:
        glossiness = legacy.get("glossinessFactor", 1)
        if texture_info := legacy.get("specularGlossinessTexture"):
            builder.update(roughness=1.0)
            self._add_map(
                builder,
                "roughness",
                texture_info,
                ALPHA_COMPONENT,
                lambda values: 1 - values * glossiness,
            )
            builder.drop_feature("a specular map")
            return
        if "glossinessFactor" in legacy:
            builder.update(roughness=round(1 - glossiness, 4))
        specular = legacy.get("specularFactor", WHITE)
        if max(builder.material.rgb) < _MAX_METAL_DIFFUSE and max(specular) > _MIN_METAL_SPECULAR:
            builder.update(rgb=to_rgb_tuple(specular), metal=1.0)


def _convert_layers(builder: MeshMaterialBuilder, extensions: dict[str, Any]) -> None:
    """Convert the factors of the clearcoat and sheen extensions."""
    inputs = {}
    if weight := extensions.get("clearcoat", {}).get("clearcoatFactor"):
        inputs["Coat Weight"] = weight
        inputs["Coat Roughness"] = extensions["clearcoat"].get("clearcoatRoughnessFactor", 0)
    if any(tint := extensions.get("sheen", {}).get("sheenColorFactor", ())):
        inputs["Sheen Weight"] = 1
        inputs["Sheen Tint"] = (*tint, 1)
        inputs["Sheen Roughness"] = extensions["sheen"].get("sheenRoughnessFactor", 0)
    builder.update(principled_inputs=tuple(inputs.items()))


def _drop_unsupported(
    builder: MeshMaterialBuilder, material: dict[str, Any], extensions: dict[str, Any]
) -> None:
    for name in extensions.keys() - _SUPPORTED_EXTENSIONS:
        builder.drop_feature(f"the extension {_EXTENSION_PREFIX}{name}")
    for name in ("clearcoat", "sheen", "specular"):
        if any(key.endswith("Texture") for key in extensions.get(name, ())):
            builder.drop_feature(f"a {name} map")
    if "attenuationDistance" in extensions.get("volume", ()):
        builder.drop_feature("volume absorption")
    if "occlusionTexture" in material:
        builder.drop_feature("an ambient occlusion map")
