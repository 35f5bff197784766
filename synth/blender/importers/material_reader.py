"""Converts a Blender material to factors and maps if they suffice, and else to a node tree."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.materials import (
    COLOURLESS_MATERIAL,
    CornerSource,
    MaterialTable,
    MeshMaterialBuilder,
    get_block_name,
    sanitise_opacity,
)
from synth.blender.importers.texture_tracing import (
    Term,
    estimate_input,
    find_upstream_nodes,
    get_source_node,
    trace_input,
)
from synth.blender.material_builder import PRINCIPLED_LAYERS, SHADER_DEFAULTS
from synth.blender.node_trees import NodeTreeWriter, get_constant
from synth.core.colour import srgb_to_linear, to_rgb_tuple
from synth.core.geometry import Floats
from synth.core.mesh import ALPHA_COMPONENT, DEFAULT_ROUGHNESS, Channel, MeshMaterial, TextureMap
from synth.utils.asset_paths import decode_text, get_reference_name

_DEFAULT_NAME = re.compile(
    r"(FrontColor|BackColor|lambert1|initialShadingGroup|standardSurface1|DefaultMaterial)(\.\d+)?"
)
_FLOAT_IMAGE_SIGNATURES = (b"v/1\x01", b"#?RADIANCE", b"#?RGBE")  # OpenEXR and Radiance HDR
_SCALAR_INPUTS: dict[Channel, str] = {
    "roughness": "Roughness",
    "metal": "Metallic",
    "transmission": "Transmission Weight",
}
_TRACED_INPUTS = {"Base Color", "Color", "Alpha", "Normal", "Emission Color"}
_TRACED_INPUTS |= {*_SCALAR_INPUTS.values()}


def _get_kind(node: Any) -> str:
    return str(node.bl_idname.removeprefix("ShaderNode"))


def _inline_nodes(material: Any) -> Any:
    """Expand groups, zones and muted nodes. The nodes live as long as the returned object."""
    output = material.node_tree.get_output_node("CYCLES")
    if output and output.target != "ALL":  # Blender inlines only an output for all engines
        for node in material.node_tree.nodes:
            if node.type == "OUTPUT_MATERIAL":
                node.target = "ALL" if node == output else "EEVEE"
    return material.inline_shader_nodes()


def _trace_alpha(shader: Any) -> Term | None:
    """Return the opacity of a shader node, or None if only baking can give it."""
    kind = _get_kind(shader) if shader else ""
    if kind == "BsdfPrincipled":
        return trace_input(shader.inputs["Alpha"])
    if kind not in ("MixShader", "AddShader"):
        return Term(np.full(3, float(kind != "BsdfTransparent")))
    first, second = (_trace_alpha(get_source_node(socket)) for socket in shader.inputs[-2:])
    if not (first and second and first.is_constant and second.is_constant):
        return None
    if kind == "AddShader":
        return Term((first.factor + second.factor - 1).clip(0, 1))
    if (first.factor == second.factor).all():
        return first
    weight = trace_input(shader.inputs[0])
    if weight and weight.is_constant and weight.cutoff is None:
        return Term(first.factor + (second.factor - first.factor) * weight.factor.clip(0, 1))
    return weight if (first.factor[0], second.factor[0]) == (0, 1) else None


def _find_main_shader(shader: Any) -> Any:
    """Return the BSDF or emission node that contributes most to a shader node, or None."""
    if shader is None or _get_kind(shader) in (*SHADER_DEFAULTS, "Emission"):
        return shader
    if _get_kind(shader) not in ("MixShader", "AddShader"):
        return None
    sockets = shader.inputs[-2:]
    if _get_kind(shader) == "MixShader" and estimate_input(shader.inputs[0])[0] > 0.5:
        sockets.reverse()
    return next(
        filter(None, (_find_main_shader(get_source_node(socket)) for socket in sockets)), None
    )


class MaterialReader(MeshMaterialBuilder):
    """Converts `material`, which may be None, on construction."""

    def __init__(self, table: MaterialTable, material: Any) -> None:
        super().__init__(table, MeshMaterial() if material else COLOURLESS_MATERIAL)
        self._is_native = table.request.importer == "blend"  # else an importer made the nodes
        self._needs_node_tree = False
        self._colour_nodes: list[Any] = []
        if material:
            inlined = _inline_nodes(material)
            self._read_material(material, inlined.node_tree.nodes)
            self._colour_nodes = []

    def _read_material(self, material: Any, nodes: Any) -> None:
        output = next((node for node in nodes if node.type == "OUTPUT_MATERIAL"), None)
        if output and output.inputs["Volume"].is_linked:
            self.drop_feature("a volume shader")
        root = output and get_source_node(output.inputs["Surface"])
        if output is None or root is None:
            self.update(rgb=to_rgb_tuple(material.diffuse_color[:3]))
            return
        if output.inputs["Displacement"].is_linked:
            self._needs_node_tree = True
            if material.displacement_method != "BUMP":
                self.drop_feature("displacement (it renders as a bump map)")
        shader = _find_main_shader(root)
        if shader != root or _get_kind(root) == "Emission":
            self._needs_node_tree = True
        if shader:
            self._read_shader(shader)
        self._read_alpha(root)
        if self._needs_node_tree:
            NodeTreeWriter(self, self._store_node_image).write_tree(output)
        is_grey = self.material.is_plain and len(set(self.material.rgb)) == 1
        if is_grey and _DEFAULT_NAME.fullmatch(get_block_name(material)):
            self.update(colourless=True)

    def _read_shader(self, shader: Any) -> None:
        inputs = {socket.identifier: socket for socket in shader.inputs}
        linked = {name for name, socket in inputs.items() if socket.is_linked}
        if self._is_native:
            self._needs_node_tree |= bool(linked - {"Base Color", "Color"})
        else:
            for name in linked - _TRACED_INPUTS:
                self.drop_feature(f"a map of {name}")
        self._colour_nodes = find_upstream_nodes(shader.inputs[0])
        self._read_colour("colour", "rgb", shader.inputs[0])
        defaults = {"Roughness": DEFAULT_ROUGHNESS} | SHADER_DEFAULTS.get(_get_kind(shader), {})
        for channel, name in _SCALAR_INPUTS.items():
            if name in inputs:
                self._read_scalar(channel, inputs[name])
            else:
                self.update(**{channel: defaults.get(name, 0.0)})
        is_unset = self.material.metal == self.material.roughness == 1  # glTF's defaults
        if is_unset and not linked & {"Metallic", "Roughness"}:
            self.update(metal=0.0, roughness=DEFAULT_ROUGHNESS)
        if self.material.transmission and not getattr(inputs.get("Thin Wall"), "default_value", 0):
            self.update(ior=round(inputs["IOR"].default_value, 4))
        if "Normal" in linked:
            self._read_normal(get_source_node(inputs["Normal"]))
        if _get_kind(shader) == "Emission":
            self.update(emission=self.material.rgb)
        if _get_kind(shader) == "BsdfPrincipled":
            if strength := estimate_input(inputs["Emission Strength"])[0]:
                self._read_colour("emission", "emission", inputs["Emission Color"], strength)
            layers = [
                (name, get_constant(inputs[name].default_value))
                for weight, parameters in PRINCIPLED_LAYERS.items()
                if inputs[weight].default_value
                for name in (weight, *parameters)
            ]
            self.update(principled_inputs=tuple(layers))

    def _read_colour(self, channel: Channel, field: str, socket: Any, scale: float = 1) -> None:
        term = trace_input(socket)
        if term and term.component is None and term.cutoff is None:
            rgb = term.factor
            if not (socket.is_linked or self.table.request.has_linear_colours):
                rgb = srgb_to_linear(rgb.clip(0, 1))
            self.update(**{field: to_rgb_tuple(rgb * scale)})
            if self._add_term(channel, term):
                return
        self._needs_node_tree = True
        self.update(**{field: to_rgb_tuple(self._estimate_colour(socket) * scale)})

    def _estimate_colour(self, socket: Any) -> Floats:
        """Return the mean of the first image that a colour depends on, else of its constants."""
        for node in find_upstream_nodes(socket):
            if node.type == "TEX_IMAGE" and node.image and node.image.size[0]:
                thumbnail = node.image.copy()
                thumbnail.scale(1, 1)
                rgb = np.array(thumbnail.pixels[:3])
                return rgb if thumbnail.is_float else srgb_to_linear(rgb)
        return estimate_input(socket)

    def _read_scalar(self, channel: Channel, socket: Any) -> None:
        term = trace_input(socket)
        if term and term.cutoff is None:
            self.update(**{channel: round(float(term.factor.mean()), 4)})
            if self._add_term(channel, term):
                return
        self._needs_node_tree = True
        self.update(**{channel: round(float(estimate_input(socket).mean()), 4)})

    def _read_normal(self, node: Any) -> None:
        if self._is_native:
            return
        is_tangent_map = node.type == "NORMAL_MAP" and node.space == "TANGENT"
        term = trace_input(node.inputs["Color"]) if is_tangent_map else None
        if not (term and self._add_term("normal", term, node.inputs["Strength"].default_value)):
            self._needs_node_tree = True

    def _read_alpha(self, root: Any) -> None:
        term = _trace_alpha(root)
        if term:
            alpha = float(term.factor.mean().clip(0, 1))
            self.update(opacity=round(alpha, 4) if self._is_native else sanitise_opacity(alpha))
            self.update(alpha_cutoff=term.cutoff)
        if not (term and self._add_term("alpha", term)):
            self.update(opacity=1.0, alpha_cutoff=None)
            self.needs_alpha_bake = self._needs_node_tree = True

    def _add_term(self, channel: Channel, term: Term, strength: float = 1.0) -> bool:
        """Add a term's attribute and image. Returns False if they need a node tree."""
        if term.attribute is not None:
            source = CornerSource("attribute", term.attribute)
            is_alpha = (channel, term.component) == ("alpha", ALPHA_COMPONENT)
            if not (is_alpha or channel == "colour"):
                return False
            if self.sources.setdefault("colours", source) != source:
                return False
            self.update(**{"vertex_alpha" if is_alpha else "vertex_colours": True})
        if not (term.image_node and term.uv_source):
            return True
        node = term.image_node
        name, content = self._read_image(node.image)
        if content.startswith(_FLOAT_IMAGE_SIGNATURES):
            return False
        is_srgb = node.image.colorspace_settings.name == "sRGB"
        reads_srgb = channel in ("colour", "emission") or term.component == ALPHA_COMPONENT
        if self._is_native and channel == "colour" and not is_srgb:
            return False
        if not (image := self.load_image(channel, name, content)):
            if channel == "emission":
                self.update(emission=COLOURLESS_MATERIAL.emission)
            return True
        wrap = node.extension, node.extension
        is_nearest = node.interpolation == "Closest"
        texture_map = TextureMap(
            channel, image, wrap=wrap, is_nearest=is_nearest, strength=strength
        )
        convert: Callable[[Floats], Floats] | None = None
        if channel == "normal":
            texture_map = replace(texture_map, channel=self.find_bump_channel(image))
        elif channel not in ("colour", "emission"):
            component = 1 if term.component is None else term.component
            if channel == "alpha" and self.table.request.importer in ("obj", "fbx"):
                component = self.find_mask_component(image)
            texture_map = replace(texture_map, component=component)
            if self._is_native and is_srgb and not reads_srgb:
                convert = srgb_to_linear
            elif channel == "roughness" and self._is_glossiness_map(name):
                convert = _invert_values
        self.add_map(texture_map, term.uv_source, convert)
        return True

    def _is_glossiness_map(self, name: str) -> bool:
        """Return whether `name` is a glossiness `map_Ns`. Blender exports roughness there."""
        request = self.table.request
        pattern = rf"^map_Ns .*{re.escape(name)}$"
        return not request.has_linear_colours and bool(
            re.search(pattern, request.mtl_text, re.MULTILINE)
        )

    def _read_image(self, image: Any) -> tuple[str, bytes]:
        """Return the file name and bytes of a Blender image; the bytes are empty if missing."""
        stored_path = decode_text(image.path_resolve("filepath", False).as_bytes())
        if image.source == "TILED":
            self.drop_feature(
                f"the UDIM tiles of {get_reference_name(stored_path)} after the first"
            )
            stored_path = stored_path.replace("<UDIM>", str(image.tiles[0].number))
        if image.packed_file:
            return self.table.read_image(
                stored_path or get_block_name(image), image.packed_file.data
            )
        if image.source == "GENERATED":
            with TemporaryDirectory() as directory:
                image.save(filepath=str(path := Path(directory, "image.png")), save_copy=True)
                return get_block_name(image), path.read_bytes()
        path = Path(bpy.path.abspath(stored_path.replace("\\", "/"), library=image.library))
        if path.is_relative_to(self.table.request.path.parent):
            path = path.relative_to(self.table.request.path.parent)
        return self.table.read_image(str(path), None)

    def _store_node_image(self, node: Any) -> str | None:
        if not node.image:
            return None
        name, content = self._read_image(node.image)
        if content.startswith(_FLOAT_IMAGE_SIGNATURES):
            self.table.texture_names.add(name)
            return self.table.add_resource(content)
        return self.load_image("colour" if node in self._colour_nodes else "image", name, content)


def _invert_values(values: Floats) -> Floats:
    return 1 - values
