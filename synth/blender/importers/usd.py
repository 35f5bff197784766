"""The USD importer, with the parameters of Omniverse MDL materials."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.builder import AssemblyBuilder, extract_meshes, validate_vertices
from synth.blender.importers.material_reader import MaterialReader
from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    WHITE,
    CornerSource,
    MaterialTable,
    MeshMaterialBuilder,
    get_block_name,
)
from synth.blender.importers.precision import list_far_objects, restore_location
from synth.core.colour import to_rgb_tuple
from synth.core.geometry import Array, Floats
from synth.core.mesh import ALPHA_COMPONENT, Channel, MeshMaterial, TextureMap
from synth.utils.asset_paths import get_reference_name, resolve_asset_path
from synth.utils.errors import SynthError

bpy.utils.expose_bundled_modules()
from pxr import Ar, Sdf, Usd, UsdGeom, UsdShade, UsdUtils  # noqa: E402

# OmniPBR's emissive intensity is a luminance in cd/m2. This one renders as white.
_WHITE_LUMINANCE = 1000
_UNSUPPORTED_PARAMETERS = {
    "ao_texture": "an ambient occlusion map",
    "detail_normalmap_texture": "a detail normal map",
    "project_uvw": "a projected texture mapping",
    "albedo_add": "an albedo offset",
    "albedo_desaturation": "an albedo desaturation",
}
_SHADER_INDEX = "synth_shader_index"  # Blender imports it as a property of the material
_DUPLICATE_SUFFIX = re.compile(r"\.\d{3,}$")  # Blender appends it to a name that is in use


class MdlReader(MeshMaterialBuilder):
    """Converts one shader on construction. Absent parameters take the shader's own defaults."""

    def __init__(self, table: MaterialTable, shader_name: str, parameters: dict[str, Any]) -> None:
        """A texture parameter is the pair of its file name and bytes."""
        super().__init__(table, MeshMaterial())
        self._parameters = parameters
        if shader_name.startswith("OmniPBR"):
            self._read_omnipbr()
        elif shader_name.startswith("OmniGlass"):
            self._read_omniglass()
        else:
            self.material = COLOURLESS_MATERIAL
            self.drop_feature(f"the shader {shader_name}")

    def _load_texture(self, channel: Channel, name: str) -> str | None:
        texture = self._parameters.get(name)
        return self.load_image(channel, *texture) if texture else None

    def _add_transformed_map(
        self, texture_map: TextureMap, convert: Callable[[Array], Array] | None = None
    ) -> None:
        get = self._parameters.get
        angle = np.radians(get("texture_rotate", 0))
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        scale = np.diag(get("texture_scale", (1, 1)))
        matrix = np.column_stack([scale @ rotation, get("texture_translate", (0, 0))])
        self.add_map(texture_map, CornerSource.from_uv_layer("", matrix), convert)

    def _read_scalar(
        self, channel: Channel, prefix: str, default: float, packed_index: int
    ) -> None:
        """Read a constant, blended towards its own map or component `packed_index` of ORM."""
        get = self._parameters.get
        constant = get(f"{prefix}_constant", default)
        self.update(**{channel: round(constant, 4)})
        is_packed = get("enable_ORM_texture")
        name = "ORM_texture" if is_packed else f"{prefix.replace('_', '')}_texture"
        influence = get(f"{prefix}_texture_influence", 0)
        if influence and (image := self._load_texture(channel, name)):
            self.update(**{channel: 1.0})
            texture_map = TextureMap(channel, image, packed_index if is_packed else 0)
            self._add_transformed_map(
                texture_map, lambda values: constant + (values - constant) * influence
            )

    def _read_omnipbr(self) -> None:
        get = self._parameters.get
        tint = np.array(get("diffuse_tint", WHITE))
        self.update(rgb=to_rgb_tuple(tint * get("diffuse_color_constant", (0.2, 0.2, 0.2))))
        if image := self._load_texture("colour", "diffuse_texture"):
            self.update(rgb=to_rgb_tuple(tint * get("albedo_brightness", 1)))
            self._add_transformed_map(TextureMap("colour", image))
        self._read_scalar("roughness", "reflection_roughness", 0.5, 1)
        self._read_scalar("metal", "metallic", 0.0, 2)
        if image := self._load_texture("normal", "normalmap_texture"):
            if get("flip_tangent_v", True):  # the default is a DirectX normal map
                pixels = self.table.get_pixels(image)[..., :3] ^ np.array([0, 255, 0], np.uint8)
                image = self.table.add_pixels(pixels)
            self._add_transformed_map(TextureMap("normal", image, strength=get("bump_factor", 1)))
        if get("enable_emission"):
            strength = get("emissive_intensity", 40) / _WHITE_LUMINANCE
            image = self._load_texture("emission", "emissive_color_texture")
            colour = WHITE if image else get("emissive_color", (1, 0.1, 0.1))
            self.update(emission=to_rgb_tuple(np.multiply(colour, strength)))
            if image := image or self._load_texture("emission", "emissive_mask_texture"):
                self._add_transformed_map(TextureMap("emission", image))
        if get("enable_opacity"):
            self.update(alpha_cutoff=get("opacity_threshold") or None)
            image = get("enable_opacity_texture") and self._load_texture("alpha", "opacity_texture")
            if image:
                component = ALPHA_COMPONENT if get("opacity_mode") == 0 else 1
                self._add_transformed_map(TextureMap("alpha", image, component))
            else:
                self.update(opacity=round(get("opacity_constant", 1), 4))
        if get("enable_clearcoat"):
            roughness = get("clearcoat_reflection_roughness", 0)
            weight = get("clearcoat_weight", 1)
            self.update(principled_inputs=(("Coat Weight", weight), ("Coat Roughness", roughness)))
        for name, feature in _UNSUPPORTED_PARAMETERS.items():
            if get(name):
                self.drop_feature(feature)

    def _read_omniglass(self) -> None:
        get = self._parameters.get
        self.update(
            rgb=to_rgb_tuple(get("glass_color", WHITE)),
            roughness=round(get("frosting_roughness", 0), 4),
            transmission=1.0,
            ior=1.0 if get("thin_walled") else round(get("glass_ior", 1.491), 4),
        )
        if any(name.endswith("_texture") and get(name) for name in self._parameters):
            self.drop_feature("the textures of OmniGlass")


def list_references(path: Path) -> list[str]:
    return [name for kind in UsdUtils.ExtractExternalReferences(str(path)) for name in kind]


def _flatten_with_resolved_textures(stage: Any, path: Path, directory: Path) -> Any:
    """Return `stage` as one layer with resolved texture paths. Blender silently drops the rest."""

    def resolve_texture(asset: str) -> str:
        if not asset or Ar.GetResolver().Resolve(asset):
            return asset
        if resolved_path := resolve_asset_path(path, asset):
            return str(resolved_path)
        # An empty file of that name is reported as missing if a part shows it.
        (
            placeholder_path := directory / re.sub(r"[^\w. -]", "_", get_reference_name(asset))
        ).touch()
        return str(placeholder_path)

    layer = stage.Flatten()
    UsdUtils.ModifyAssetPaths(layer, resolve_texture)
    return layer


def _find_non_preview_shaders(stage: Any) -> dict[Any, Any]:
    """Return the surface shader of each material prim that has no UsdPreviewSurface."""
    shaders = {}
    roots = stage.GetPseudoRoot(), *stage.GetPrototypes()
    for prim in (prim for root in roots for prim in Usd.PrimRange.AllPrims(root)):
        if prim.GetTypeName() == "Material":
            material = UsdShade.Material(prim)
            sources = [material.ComputeSurfaceSource(context)[0] for context in ("", "mdl", "mtlx")]
            sources = [source for source in sources if source]
            if sources and sources[0].GetShaderId() != "UsdPreviewSurface":
                shaders[prim] = sources[0]
    return shaders


def _read_parameter(shader_input: Any) -> Any:
    """Return an input's value, through the material's interface; for an asset, name and bytes."""
    attributes = shader_input.GetValueProducingAttributes(False)
    value = attributes[0].Get() if attributes else None
    if not isinstance(value, Sdf.AssetPath):
        return value
    if not value.path:
        return None
    asset = Ar.GetResolver().OpenAsset(Ar.ResolvedPath(value.resolvedPath))
    content = asset.Read(asset.GetSize(), 0) if asset and asset.GetSize() else b""
    return get_reference_name(value.path).rpartition("[")[2].rstrip("]"), bytes(content)


def _read_material(table: MaterialTable, shaders: list[Any], material: Any) -> MeshMaterialBuilder:
    if not material or _SHADER_INDEX not in material:
        return MaterialReader(table, material)
    shader = shaders[material[_SHADER_INDEX]]
    asset = shader.GetSourceAsset("mdl")
    name = Path(get_reference_name(asset.path)).stem if asset else shader.GetShaderId()
    values = {entry.GetBaseName(): _read_parameter(entry) for entry in shader.GetInputs()}
    return MdlReader(table, name, {key: item for key, item in values.items() if item is not None})


def _get_prim_path(blender_object: Any) -> str:
    parent_path = _get_prim_path(blender_object.parent) if blender_object.parent else ""
    return f"{parent_path}/{_DUPLICATE_SUFFIX.sub('', get_block_name(blender_object))}"


def _restore_coordinates(stage: Any, root_matrix: Floats) -> None:
    """Restore far locations in float64, and reject an invalid vertex of a visible face."""
    time = Usd.TimeCode(bpy.context.scene.frame_current)
    for root in (stage.GetPseudoRoot(), *stage.GetPrototypes()):
        for mesh in filter(None, map(UsdGeom.Mesh, Usd.PrimRange(root))):
            points = np.asarray(mesh.GetPointsAttr().Get(time) or [])
            if not np.isfinite(points).all() and mesh.ComputeVisibility(time) != "invisible":
                indices = np.asarray(mesh.GetFaceVertexIndicesAttr().Get(time) or [], int)
                validate_vertices(points.take(indices, axis=0, mode="clip"))
    for blender_object in list_far_objects():
        if xformable := UsdGeom.Xformable(stage.GetPrimAtPath(_get_prim_path(blender_object))):
            location = np.array(xformable.GetLocalTransformation(time).ExtractTranslation())
            restore_location(blender_object, location, root_matrix)


def import_model(builder: AssemblyBuilder) -> None:
    bpy.ops.wm.read_factory_settings(use_empty=True)  # a .blend file may have been open
    stage = Usd.Stage.Open(str(builder.path))
    if errors := stage.GetCompositionErrors():  # Blender would silently omit those parts
        raise SynthError(
            f"is incomplete: {str(errors[0]).strip()} Copy its layers into the same directory."
        )
    up_axis = UsdGeom.GetStageUpAxis(stage).lower()
    root_matrix = builder.set_coordinate_system(UsdGeom.GetStageMetersPerUnit(stage), up_axis)
    with TemporaryDirectory() as directory:
        path = builder.path
        shaders: list[Any] = []
        unresolved_paths = UsdUtils.ComputeAllDependencies(str(path))[2]
        if unresolved_paths or _find_non_preview_shaders(stage):
            stage = Usd.Stage.Open(_flatten_with_resolved_textures(stage, path, Path(directory)))
            for prim, shader in _find_non_preview_shaders(stage).items():
                if not prim.IsInPrototype():  # a flattened layer defines each prototype as well
                    index_type = Sdf.ValueTypeNames.Int
                    prim.CreateAttribute(_SHADER_INDEX, index_type).Set(len(shaders))
                    shaders.append(shader)
            stage.GetRootLayer().Export(str(path := Path(directory, "flattened.usdc")))
        bpy.ops.wm.usd_import(  # it applies the unit and the up axis
            filepath=str(path),
            import_cameras=False,
            import_lights=False,
            import_curves=False,
            import_volumes=False,
            create_world_material=False,
            validate_meshes=True,
            merge_parent_xform=False,  # it would drop the part's name for its mesh's
        )
        _restore_coordinates(stage, root_matrix)
        extract_meshes(
            builder, read_material=partial(_read_material, builder.material_table, shaders)
        )
