"""Shader graph construction, and the shaders that are calibrated to show their base colour."""

from dataclasses import dataclass
from typing import Any

import bpy

from synth.core.colour import Rgb
from synth.core.frame_spec import MaterialOverride

NodeInputs = dict[str | int, Any]  # constants and output sockets, by identifier, name or index
VERTEX_COLOURS = "colours"
_PLASTIC_IOR = 1.5
_MAX_HIGHLIGHT_RATIO = 0.65  # few rays find a sharp highlight, and the denoiser drops some
_WHITE = (1, 1, 1, 1)


class ShaderGraph:
    """Clears and rebuilds a node tree. An input is a constant, an output socket or None."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree
        tree.nodes.clear()

    def add_node(self, kind: str, inputs: NodeInputs | None = None, **settings: Any) -> Any:
        node = self._tree.nodes.new(kind if "Node" in kind else f"ShaderNode{kind}")
        for name, value in settings.items():
            setattr(node, name, value)
        self.set_inputs(node, inputs or {})
        return node

    def set_inputs(self, node: Any, inputs: NodeInputs) -> None:
        by_identifier = {socket.identifier: socket for socket in node.inputs}
        for key, value in inputs.items():
            socket = by_identifier.get(key) or node.inputs[key]
            if isinstance(value, bpy.types.NodeSocket):
                self._tree.links.new(value, socket)
            elif value is not None:
                socket.default_value = value

    def add_output(self, kind: str, inputs: NodeInputs | None = None, **settings: Any) -> Any:
        """Add a node, and return its first output socket."""
        return self.add_node(kind, inputs, **settings).outputs[0]

    def add_math(self, operation: str, *operands: Any) -> Any:
        return self.add_output("Math", dict(enumerate(operands)), operation=operation)

    def add_vector_math(self, operation: str, *operands: Any) -> Any:
        return self.add_output("VectorMath", dict(enumerate(operands)), operation=operation)

    def mix_shaders(self, weight: Any, first: Any, second: Any) -> Any:
        """Return the shader `(1 - weight) * first + weight * second`."""
        return self.add_output("MixShader", {0: weight, 1: first, 2: second})

    def multiply_scalars(self, first: Any, second: Any) -> Any:
        """Return the product of two scalars, adding no node where one is a constant 0 or 1."""
        for constant, other in ((first, second), (second, first)):
            if constant in (0, 1):
                return other if constant else 0
        return self.add_math("MULTIPLY", first, second)


@dataclass(frozen=True)
class ShaderVariant:
    """The fields of a `MaterialOverride` that need a separate Blender material.

    Colour and roughness are stored on each object instead, so no shader is rebuilt between frames.
    """

    overrides_colour: bool
    overrides_roughness: bool
    metal: float | None
    opacity: float | None
    shader: str | None

    @staticmethod
    def from_override(override: MaterialOverride) -> "ShaderVariant":
        return ShaderVariant(
            overrides_colour=override.rgb is not None,
            overrides_roughness=override.roughness is not None,
            metal=override.metal,
            opacity=override.opacity,
            shader=override.shader,
        )


def set_object_material_values(
    blender_object: Any, rgb: Rgb | None, roughness: float | None
) -> None:
    """Store overrides in the object's RGBA colour, which shaders read from Object Info."""
    blender_object.color = (*(rgb or (1, 1, 1)), 1 if roughness is None else roughness)


def _add_fresnel(graph: ShaderGraph, normal: Any) -> Any:
    # Cycles inverts the IOR on a back face, but both sides of a sheet are exterior.
    is_backfacing = graph.add_node("NewGeometry").outputs["Backfacing"]
    ior = graph.add_math(
        "MULTIPLY_ADD", is_backfacing, 1 / _PLASTIC_IOR - _PLASTIC_IOR, _PLASTIC_IOR
    )
    return graph.add_output("Fresnel", {"IOR": ior, "Normal": normal})


def _add_glossy(
    graph: ShaderGraph, colour: Any, roughness: Any, normal: Any, anisotropy: float = 0
) -> Any:
    inputs: NodeInputs = {"Color": colour, "Roughness": roughness, "Normal": normal}
    return graph.add_output("BsdfAnisotropic", inputs | {"Anisotropy": anisotropy})


def add_plastic_shader(graph: ShaderGraph, colour: Any, roughness: Any, normal: Any = None) -> Any:
    # The highlight adds white, which is subtracted from the diffuse colour. The minimum channel
    # therefore limits the highlight: pure red has none.
    red, green, blue = graph.add_node("SeparateColor", {0: colour}).outputs
    min_channel = graph.add_math("MINIMUM", graph.add_math("MINIMUM", red, green), blue)
    max_highlight = graph.add_math("MULTIPLY", min_channel, _MAX_HIGHLIGHT_RATIO)
    highlight = graph.add_math("MINIMUM", _add_fresnel(graph, normal), max_highlight)
    remainder = graph.add_vector_math("SUBTRACT", colour, highlight)
    base = graph.add_vector_math("DIVIDE", remainder, graph.add_math("SUBTRACT", 1, highlight))
    diffuse = graph.add_output("BsdfDiffuse", {"Color": base, "Normal": normal})
    return graph.mix_shaders(highlight, diffuse, _add_glossy(graph, _WHITE, roughness, normal))


def add_metal_shader(graph: ShaderGraph, colour: Any, roughness: Any, normal: Any = None) -> Any:
    # Cycles darkens rough metal at each microfacet bounce, so high roughness blends to diffuse.
    diffuse_weight = graph.add_output(
        "MapRange", {"Value": roughness, "From Min": 0.35, "From Max": 0.8}
    )
    diffuse = graph.add_output("BsdfDiffuse", {"Color": colour, "Normal": normal})
    return graph.mix_shaders(diffuse_weight, _add_glossy(graph, colour, roughness, normal), diffuse)


def _add_brushed_metal_shader(graph: ShaderGraph, colour: Any, roughness: Any, normal: Any) -> Any:
    """Add anisotropic metal with fine rings about the object's Z axis."""
    coordinates = graph.add_vector_math("MULTIPLY", graph.add_output("TexCoord"), (3, 3, 240))
    streaks = graph.add_output("TexNoise", {"Vector": coordinates, "Scale": 1, "Detail": 0})
    brightness = graph.add_math("MULTIPLY_ADD", streaks, 0.3, 0.85)
    streaked_colour = graph.add_vector_math("MULTIPLY", colour, brightness)
    return _add_glossy(graph, streaked_colour, roughness, normal, anisotropy=0.6)


def _add_grain(graph: ShaderGraph, colour: Any, roughness: Any) -> Any:
    """Return `colour` modulated by noise, as on a casting. `roughness` seeds the noise scale."""
    fineness = graph.add_math("FRACT", graph.add_math("MULTIPLY", roughness, 97))
    scale = graph.add_math("POWER", 50, graph.add_math("MULTIPLY_ADD", fineness, 0.65, 0.35))
    coordinates = graph.add_output("TexCoord")
    noise = graph.add_output("TexNoise", {"Vector": coordinates, "Scale": scale, "Roughness": 0.7})
    brightness = graph.add_output("MapRange", {"Value": noise, "From Min": 0.38, "From Max": 0.58})
    return graph.add_vector_math(
        "MULTIPLY", colour, graph.add_math("MULTIPLY_ADD", brightness, 0.8, 0.2)
    )


def _add_glass_shader(
    graph: ShaderGraph, colour: Any, roughness: Any, normal: Any, ior: Any = _PLASTIC_IOR
) -> Any:
    # Shadow and diffuse rays are not refracted, as caustics need many samples.
    light_path = graph.add_node("LightPath").outputs
    is_lighting_ray = graph.add_math(
        "MAXIMUM", light_path["Is Shadow Ray"], light_path["Diffuse Depth"]
    )
    refracted = graph.add_output(
        "BsdfGlass", {"Color": colour, "Roughness": roughness, "IOR": ior, "Normal": normal}
    )
    transparent = graph.add_output(
        "BsdfTransparent", {"Color": graph.add_vector_math("MULTIPLY", colour, [0.85] * 3)}
    )
    return graph.mix_shaders(is_lighting_ray, refracted, transparent)


def _add_thin_glass(graph: ShaderGraph, colour: Any, roughness: Any, normal: Any) -> Any:
    """Add a transmissive wall that does not refract. Roughness frosts it."""
    frosting = graph.add_output("MapRange", {"Value": roughness, "From Min": 0.3, "From Max": 0.7})
    clear = graph.add_output("BsdfTransparent", {"Color": colour})
    transmitted = graph.mix_shaders(
        frosting, clear, graph.add_output("BsdfTranslucent", {"Color": colour})
    )
    reflected = _add_glossy(graph, _WHITE, roughness, normal)
    return graph.mix_shaders(_add_fresnel(graph, normal), transmitted, reflected)


def add_calibrated_shader(
    graph: ShaderGraph, inputs: NodeInputs, shader_name: str | None, is_thin: bool
) -> Any:
    """Add the calibrated equivalent of a Principled BSDF with `inputs`, without its alpha."""
    colour, roughness, normal = inputs["Base Color"], inputs["Roughness"], inputs.get("Normal")
    if shader_name == "grained":
        colour = _add_grain(graph, colour, roughness)
    add_dielectric = _add_glass_shader if shader_name == "glass" else add_plastic_shader
    dielectric = add_dielectric(graph, colour, roughness, normal)
    if transmission := inputs.get("Transmission Weight"):
        if is_thin:
            transmitted = _add_thin_glass(graph, colour, roughness, normal)
        else:
            transmitted = _add_glass_shader(graph, colour, roughness, normal, inputs["IOR"])
        dielectric = graph.mix_shaders(transmission, dielectric, transmitted)
    add_conductor = _add_brushed_metal_shader if shader_name == "brushed" else add_metal_shader
    conductor = add_conductor(graph, colour, roughness, normal)
    # Cycles drops the unused side of a mix whose weight is 0 or 1.
    shader = graph.mix_shaders(inputs.get("Metallic", 0), dielectric, conductor)
    if strength := inputs.get("Emission Strength"):
        emission = graph.add_output(
            "Emission", {"Color": inputs["Emission Color"], "Strength": strength}
        )
        shader = graph.add_output("AddShader", {0: shader, 1: emission})
    return shader


def create_packed_image(name: str, content: bytes) -> Any:
    """Return a new Blender image that holds the image file `content`."""
    image = bpy.data.images.new(name, 1, 1)
    image.pack(data=content, data_len=len(content))
    image.source = "FILE"
    return image


def create_material() -> tuple[Any, ShaderGraph]:
    material = bpy.data.materials.new("surface")
    return material, ShaderGraph(material.node_tree)
