"""Builds a Blender material from a `MeshMaterial` and the scene's `material` overrides."""

from collections.abc import Callable
from typing import Any

import bpy

from synth.blender.materials import (
    VERTEX_COLOURS,
    NodeInputs,
    ShaderVariant,
    add_calibrated_shader,
    create_material,
    create_packed_image,
)
from synth.blender.node_trees import build_node_tree, list_node_kinds
from synth.core.geometry import Array
from synth.core.mesh import ALPHA_COMPONENT, DEFAULT_ROUGHNESS, Channel, MeshMaterial, TextureMap

# The shader nodes that the scene's keys apply to, with the Principled inputs that each implies.
SHADER_DEFAULTS: dict[str, dict[str, float]] = {
    "BsdfPrincipled": {},
    "BsdfDiffuse": {},
    "SubsurfaceScattering": {},
    "BsdfAnisotropic": {"Metallic": 1.0},
    "BsdfMetallic": {"Metallic": 1.0},
    "BsdfGlass": {"Transmission Weight": 1.0},
    "BsdfRefraction": {"Transmission Weight": 1.0},
}
# The Principled BSDF's layers that the calibrated shader lacks: each weight, and its parameters.
PRINCIPLED_LAYERS = {
    "Coat Weight": ("Coat Roughness", "Coat IOR", "Coat Tint"),
    "Sheen Weight": ("Sheen Roughness", "Sheen Tint"),
    "Subsurface Weight": ("Subsurface Radius", "Subsurface Scale"),
    "Anisotropic": ("Anisotropic Rotation",),
    "Thin Film Thickness": ("Thin Film IOR",),
}
_BUMP_DISTANCE_M = 0.001  # between black and white in a height map, which states no scale
_WRAP_OPERATIONS = {"REPEAT": "FRACT", "MIRROR": "PINGPONG"}
_NO_OVERRIDES = ShaderVariant(False, False, None, None, None)


class _MaterialBuilder:
    def __init__(
        self,
        variant: ShaderVariant,
        mesh_material: MeshMaterial,
        read_array: Callable[[str], Array],
    ) -> None:
        self.material, self._graph = create_material()
        self._variant = variant
        self._mesh_material = mesh_material
        self._read_array = read_array
        self._object_info = self._graph.add_node("ObjectInfo").outputs
        self._node_tree_json = (
            read_array(mesh_material.node_tree).tobytes() if mesh_material.node_tree else b""
        )
        # The scene's opacity replaces the file's, but multiplies a cut-out.
        self._keeps_alpha = variant.opacity is None or mesh_material.has_alpha_map

    def _get_image(self, name: str, colour_space: str, alpha_mode: str) -> Any:
        key = f"{name} {colour_space} {alpha_mode}"
        if (image := bpy.data.images.get(key)) is None:
            image = create_packed_image(key, self._read_array(name).tobytes())
            image.colorspace_settings.name = colour_space
            image.alpha_mode = alpha_mode
        return image

    def _add_texture(self, texture_map: TextureMap) -> Any:
        """Add an image node, and return its colour or the component that the map reads."""
        graph = self._graph
        uvs = graph.add_output("UVMap", uv_map=texture_map.uv_array)
        extension = texture_map.wrap[0]
        if extension != texture_map.wrap[1]:  # Blender has one mode for both axes
            coordinates = graph.add_node("SeparateXYZ", {0: uvs}).outputs
            wrapped = [
                graph.add_math(_WRAP_OPERATIONS[wrap], value, 1)
                if wrap in _WRAP_OPERATIONS
                else value
                for wrap, value in zip(texture_map.wrap, coordinates, strict=False)
            ]
            uvs = graph.add_output("CombineXYZ", dict(enumerate(wrapped)))
            extension = "EXTEND"
        is_alpha = texture_map.component == ALPHA_COMPONENT
        is_srgb = is_alpha or texture_map.channel in ("colour", "emission")
        # In Blender's other alpha modes, an image is black wherever its alpha is 0.
        image = self._get_image(
            texture_map.image, "sRGB" if is_srgb else "Non-Color", "CHANNEL_PACKED"
        )
        colour, alpha = graph.add_node(
            "TexImage",
            {"Vector": uvs},
            image=image,
            extension=extension,
            interpolation="Closest" if texture_map.is_nearest else "Linear",
        ).outputs
        if is_alpha or texture_map.component is None:
            return alpha if is_alpha else colour
        return graph.add_node("SeparateColor", {0: colour}).outputs[texture_map.component]

    def _add_scalar(self, channel: Channel, factor: float) -> Any:
        texture_map = self._mesh_material.get_map(channel)
        return self._graph.multiply_scalars(
            factor, self._add_texture(texture_map) if texture_map else 1
        )

    def _add_colour(self, channel: Channel, rgb: Any) -> Any:
        graph = self._graph
        colour = graph.add_output("CombineColor", dict(enumerate(rgb)))
        if channel == "colour" and self._mesh_material.vertex_colours:
            vertex_colour = graph.add_output("VertexColor", layer_name=VERTEX_COLOURS)
            colour = graph.add_vector_math("MULTIPLY", colour, vertex_colour)
        if texture_map := self._mesh_material.get_map(channel):
            colour = graph.add_vector_math("MULTIPLY", colour, self._add_texture(texture_map))
        return colour

    def _add_alpha(self) -> Any:
        graph, mesh_material = self._graph, self._mesh_material
        alpha = self._add_scalar("alpha", mesh_material.opacity)
        if mesh_material.vertex_alpha:
            outputs = graph.add_node("VertexColor", layer_name=VERTEX_COLOURS).outputs
            alpha = graph.multiply_scalars(alpha, outputs["Alpha"])
        if mesh_material.alpha_cutoff is None:
            return alpha
        if not mesh_material.has_alpha_map:
            return float(alpha >= mesh_material.alpha_cutoff)
        return graph.add_math(
            "SUBTRACT", 1, graph.add_math("LESS_THAN", alpha, mesh_material.alpha_cutoff)
        )

    def _add_normal(self) -> Any:
        if texture_map := self._mesh_material.get_map("normal"):
            inputs: NodeInputs = {
                "Color": self._add_texture(texture_map),
                "Strength": texture_map.strength,
            }
            return self._graph.add_output("NormalMap", inputs, uv_map=texture_map.uv_array)
        if texture_map := self._mesh_material.get_map("height"):
            distance = _BUMP_DISTANCE_M * texture_map.strength
            inputs = {"Height": self._add_texture(texture_map), "Distance": distance}
            return self._graph.add_output("Bump", inputs)
        return None

    def _add_principled_inputs(self) -> NodeInputs:
        mesh_material = self._mesh_material
        inputs: NodeInputs = {
            "Roughness": self._add_scalar("roughness", mesh_material.roughness),
            "Metallic": self._add_scalar("metal", mesh_material.metal),
            "Transmission Weight": self._add_scalar("transmission", mesh_material.transmission),
            "Alpha": self._add_alpha(),
            "Normal": self._add_normal(),
        }
        if not self._variant.overrides_colour:
            inputs["Base Color"] = self._add_colour("colour", mesh_material.rgb)
        if mesh_material.ior != 1:
            inputs["IOR"] = mesh_material.ior
        if any(mesh_material.emission):
            inputs["Emission Color"] = self._add_colour("emission", mesh_material.emission)
            inputs["Emission Strength"] = 1
        inputs.update(mesh_material.principled_inputs)
        return inputs

    def _mix_transparency(self, alpha: Any, shader: Any) -> Any:
        if alpha == 1:
            return shader
        return self._graph.mix_shaders(alpha, self._graph.add_output("BsdfTransparent"), shader)

    def _add_principled(self, file_inputs: NodeInputs) -> Any:
        """Add the shader for a Principled BSDF's inputs, after the scene's overrides."""
        variant, inputs = self._variant, dict(file_inputs)
        if variant.overrides_colour:
            inputs["Base Color"] = self._object_info["Color"]
        if variant.overrides_roughness:
            inputs["Roughness"] = self._object_info["Alpha"]
        if variant.metal is not None:
            inputs["Metallic"] = variant.metal
        if variant.opacity is not None:
            inputs["Transmission Weight"] = 0
        if not self._keeps_alpha:
            inputs["Alpha"] = 1
        is_thin = self._mesh_material.ior == 1
        has_layers = any(map(inputs.get, PRINCIPLED_LAYERS)) or _is_linked(
            inputs.get("Specular IOR Level")
        )
        if has_layers and not (variant.overrides_colour or variant.shader):
            if inputs.get("Transmission Weight"):
                inputs["Thin Wall"] = is_thin
            return self._graph.add_output("BsdfPrincipled", inputs)
        for name in ("Base Color", "Emission Color"):
            if isinstance(inputs.get(name), list):  # the calibrated shader links it as a vector
                inputs[name] = self._graph.add_output(
                    "CombineColor", dict(enumerate(inputs[name][:3]))
                )
        shader = add_calibrated_shader(self._graph, inputs, variant.shader, is_thin)
        return self._mix_transparency(inputs.get("Alpha", 1), shader)

    def _replace_shader(self, kind: str, inputs: NodeInputs) -> Any:
        variant = self._variant
        if kind == "BsdfPrincipled":
            return self._add_principled(inputs)
        defaults = SHADER_DEFAULTS.get(kind)
        if defaults is not None and (variant != _NO_OVERRIDES or "Transmission Weight" in defaults):
            colour = inputs.get("Color", inputs.get("Base Color", [1, 1, 1]))
            converted: NodeInputs = {"Base Color": colour, "Roughness": DEFAULT_ROUGHNESS}
            converted.update(defaults)
            if kind == "BsdfDiffuse":
                inputs["Roughness"] = 1
            names = inputs.keys() & {"Roughness", "Normal", "IOR"}
            return self._add_principled(converted | {name: inputs[name] for name in names})
        # Where nothing reflects, the emission is the only colour that the scene can set.
        is_tinted = kind == "Emission" and variant.overrides_colour
        if is_tinted and not list_node_kinds(self._node_tree_json) & SHADER_DEFAULTS.keys():
            inputs["Color"] = self._object_info["Color"]
        if not self._keeps_alpha:
            if kind == "BsdfTransparent":
                return None
            shaders = [inputs.get("Shader"), inputs.get("Shader_001")]
            if kind == "MixShader" and None in shaders:
                return shaders[0] or shaders[1]
        return NotImplemented

    def _replace_with_alpha(self, kind: str, inputs: NodeInputs) -> Any:
        """Replace a shader node with its opacity, as a scalar."""
        if kind == "AddShader":  # transparencies add, and so opacities do not
            opacities = [inputs.get(name) or 1 for name in ("Shader", "Shader_001")]
            return self._graph.add_math("SUBTRACT", self._graph.add_math("ADD", *opacities), 1)
        if kind == "MixShader":
            opacities = [inputs.get(name) or 1 for name in ("Shader", "Shader_001")]
            mapping: NodeInputs = {
                "Value": inputs["Fac"],
                "To Min": opacities[0],
                "To Max": opacities[1],
            }
            return self._graph.add_output("MapRange", mapping)
        if kind.startswith("Bsdf") or kind in ("Emission", "SubsurfaceScattering"):
            return self._graph.add_math(
                "ADD", inputs.get("Alpha", float(kind != "BsdfTransparent")), 0
            )
        return NotImplemented

    def _add_node_tree(self, replace_shader: Callable[[str, NodeInputs], Any]) -> NodeInputs:
        return build_node_tree(self._graph, self._node_tree_json, self._get_image, replace_shader)

    def build(self) -> Any:
        if self._mesh_material.node_tree:
            outputs = self._add_node_tree(self._replace_shader)
        else:
            outputs = {"Surface": self._add_principled(self._add_principled_inputs())}
        if self._variant.opacity is not None:
            outputs["Surface"] = self._mix_transparency(self._variant.opacity, outputs["Surface"])
        self._graph.add_node("OutputMaterial", outputs)
        # Sampled as lamps, emissive parts would take the few light samples from the real ones.
        self.material.cycles.emission_sampling = "NONE"
        return self.material

    def build_alpha(self) -> Any:
        opacity = self._add_node_tree(self._replace_with_alpha)["Surface"]
        emission = self._graph.add_output("Emission", {"Strength": opacity})
        self._graph.add_node("OutputMaterial", {"Surface": emission})
        return self.material


def _is_linked(value: Any) -> bool:
    return isinstance(value, bpy.types.NodeSocket)


def build_material(
    variant: ShaderVariant, mesh_material: MeshMaterial, read_array: Callable[[str], Array]
) -> Any:
    """Return a new material. `read_array` gives the material's images and node tree by name."""
    return _MaterialBuilder(variant, mesh_material, read_array).build()


def build_alpha_material(mesh_material: MeshMaterial, read_array: Callable[[str], Array]) -> Any:
    """Return a material that emits the alpha of the material's node tree, for baking."""
    return _MaterialBuilder(_NO_OVERRIDES, mesh_material, read_array).build_alpha()
