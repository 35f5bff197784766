"""A material's inlined shader nodes as JSON, and back.

Only node types, constants and links are stored, so a cached tree holds no script, driver or path.
Images and the source mesh's coordinates become references to arrays of the cached mesh.
"""

import json
from collections.abc import Callable
from typing import Any

import bpy
import numpy as np

from synth.blender.importers.materials import CornerSource, MeshMaterialBuilder
from synth.blender.materials import NodeInputs, ShaderGraph

_UNSUPPORTED_NODES = {
    "ShaderNodeScript": "an OSL script",
    "ShaderNodeTexIES": "an IES texture",
    "ShaderNodeHoldout": "a holdout shader",
    "ShaderNodeBsdfRayPortal": "a ray portal shader",
    "ShaderNodeShaderToRGB": "a Shader to RGB node",
    "ShaderNodeEeveeSpecular": "an EEVEE specular shader",
    "NodeUndefined": "a node of an unknown type",
}
# The outputs that depend on the source object, which the cached mesh merges with others.
_OUTPUT_SOURCES = {
    ("ShaderNodeTexCoord", "Generated"): CornerSource("generated"),
    ("ShaderNodeTexCoord", "Object"): CornerSource("object"),
    ("ShaderNodeTexCoord", "Normal"): CornerSource("normal"),
    ("ShaderNodeTexCoord", "UV"): CornerSource.from_uv_layer(),
    ("ShaderNodeNewGeometry", "Position"): CornerSource("position"),
    ("ShaderNodeNewGeometry", "Random Per Island"): CornerSource("island"),
    ("ShaderNodeObjectInfo", "Location"): CornerSource("property", "location"),
    ("ShaderNodeObjectInfo", "Color"): CornerSource("property", "color"),
    ("ShaderNodeObjectInfo", "Alpha"): CornerSource("property", "alpha"),
    ("ShaderNodeObjectInfo", "Object Index"): CornerSource("property", "pass_index"),
    ("ShaderNodeObjectInfo", "Random"): CornerSource("property", "random"),
}
_NESTED_STRUCT_NAMES = ("color_ramp", "mapping", "texture_mapping", "color_mapping")
_POINT_FIELDS = {"elements": ("position", "color"), "points": ("location", "handle_type")}


def get_constant(value: Any) -> Any:
    """Return an RNA value as a hashable JSON value."""
    return value if isinstance(value, str | int | float) else tuple(value)


def _read_properties(struct: Any) -> dict[str, Any]:
    """Return the settings of a node, or of a colour ramp, curve or mapping within one."""
    inherited = bpy.types.Node.bl_rna.properties if isinstance(struct, bpy.types.Node) else ()
    properties: dict[str, Any] = {}
    for definition in struct.bl_rna.properties:
        name = definition.identifier
        if name in inherited:
            continue
        value = getattr(struct, name)
        if name in _NESTED_STRUCT_NAMES and definition.type == "POINTER":
            properties[name] = _read_properties(value)
        elif name == "curves":
            properties[name] = [*map(_read_properties, value)]
        elif fields := _POINT_FIELDS.get(name):
            properties[name] = [
                [get_constant(getattr(point, field)) for field in fields] for point in value
            ]
        elif definition.type in ("BOOLEAN", "INT", "FLOAT", "ENUM") and not definition.is_readonly:
            properties[name] = get_constant(value)
    return properties


def _write_properties(struct: Any, properties: dict[str, Any]) -> None:
    for name, value in properties.items():
        if isinstance(value, dict):
            _write_properties(getattr(struct, name), value)
        elif name == "curves":
            for curve, curve_properties in zip(struct.curves, value, strict=True):
                _write_properties(curve, curve_properties)
        elif name == "elements":
            struct.elements.remove(struct.elements[1])  # a new ramp has two, and must keep one
            struct.elements[0].position = value[0][0]
            for position, _ in value[1:]:
                struct.elements.new(position)
            for element, (_, colour) in zip(struct.elements, value, strict=True):
                element.color = colour
        elif name == "points":
            for _ in value[len(struct.points) :]:
                struct.points.new(0, 0)
            for point, (location, handle_type) in zip(struct.points, value, strict=True):
                point.location, point.handle_type = location, handle_type
        elif isinstance(value, list) or getattr(struct, name) != value:
            setattr(struct, name, value)
    if isinstance(struct, bpy.types.CurveMapping):
        struct.update()


class NodeTreeWriter:
    """Serialises the nodes that an output depends on, each after its inputs."""

    def __init__(
        self, builder: MeshMaterialBuilder, load_image: Callable[[Any], str | None]
    ) -> None:
        """`load_image` stores a texture node's image, and gives its array name or None."""
        self._builder = builder
        self._load_image = load_image
        self._records: list[dict[str, Any]] = []
        self._indices: dict[Any, int | None] = {}
        self._array_names: set[str] = set()

    def write_tree(self, output: Any) -> None:
        """Give the builder's material the tree that ends in the material output node `output`."""
        inputs = {
            name: self._write_link(output.inputs[name]) for name in ("Surface", "Displacement")
        }
        self._append_record({"kind": output.bl_idname, "inputs": inputs})
        name = self._builder.table.add_resource(json.dumps(self._records).encode())
        self._builder.update(node_tree=name, node_inputs=tuple(sorted(self._array_names)))

    def _append_record(self, record: dict[str, Any]) -> int:
        self._records.append({"properties": {}, "inputs": {}} | record)
        return len(self._records) - 1

    def _allocate_array(self, source: CornerSource) -> str:
        self._array_names.add(name := self._builder.allocate_array(source))
        return name

    def _write_source(self, source: CornerSource, output: str = "Vector") -> dict[str, Any]:
        properties = {"attribute_name": self._allocate_array(source)}
        index = self._append_record({"kind": "ShaderNodeAttribute", "properties": properties})
        return {"node": index, "output": output}

    def _write_link(self, socket: Any) -> dict[str, Any] | None:
        """Return the link into an input socket, or None if it has none that can be kept."""
        if not socket.is_linked:
            return None
        node, output = socket.links[0].from_node, socket.links[0].from_socket
        if source := _OUTPUT_SOURCES.get((node.bl_idname, output.identifier)):
            if source.kind == "object" and node.object:
                matrix = np.ravel(node.object.matrix_world.inverted_safe())
                source = CornerSource("position", matrix=tuple(matrix.tolist()))
            return self._write_source(source, "Fac" if output.type == "VALUE" else "Vector")
        if node.type == "UVMAP":
            return self._write_source(CornerSource.from_uv_layer(node.uv_map))
        if node.type == "VERTEX_COLOR":
            return self._write_source(CornerSource("attribute", node.layer_name), output.identifier)
        if node.type == "ATTRIBUTE":
            source = CornerSource("attribute", node.attribute_name)
            if node.attribute_type != "GEOMETRY":
                source = CornerSource("property", node.attribute_name)
            return self._write_source(source, output.identifier)
        if node not in self._indices:
            self._indices[node] = self._write_node(node)
        index = self._indices[node]
        return None if index is None else {"node": index, "output": output.identifier}

    def _write_node(self, node: Any) -> int | None:
        if feature := _UNSUPPORTED_NODES.get(node.bl_idname):
            self._builder.drop_feature(feature)
            return None
        record = {"kind": node.bl_idname, "properties": _read_properties(node), "inputs": {}}
        if hasattr(node, "image"):
            if not (image := self._load_image(node)):
                return None
            self._array_names.add(image)
            record["image"] = image, node.image.colorspace_settings.name, node.image.alpha_mode
        if hasattr(node, "uv_map"):
            source = CornerSource.from_uv_layer(node.uv_map)
            record["properties"]["uv_map"] = self._allocate_array(source)
        if node.type in ("RGB", "VALUE", "NORMAL"):
            record["value"] = get_constant(node.outputs[0].default_value)
        for socket in (socket for socket in node.inputs if socket.enabled):
            if link := self._write_link(socket):
                record["inputs"][socket.identifier] = link
            elif socket.identifier == "Vector" and hasattr(node, "texture_mapping"):
                is_image = node.type == "TEX_IMAGE"
                source = CornerSource.from_uv_layer() if is_image else CornerSource("generated")
                record["inputs"]["Vector"] = self._write_source(source)
            elif hasattr(socket, "default_value") and not socket.hide_value:
                record["inputs"][socket.identifier] = get_constant(socket.default_value)
        return self._append_record(record)


def list_node_kinds(content: bytes) -> set[str]:
    """Return the types of a serialised tree's nodes, without "ShaderNode"."""
    return {record["kind"].removeprefix("ShaderNode") for record in json.loads(content)}


def build_node_tree(
    graph: ShaderGraph,
    content: bytes,
    get_image: Callable[[str, str, str], Any],
    replace_shader: Callable[[str, NodeInputs], Any],
) -> NodeInputs:
    """Add a serialised tree's nodes to `graph`, and return the inputs of its material output.

    Args:
        graph: The tree to add to.
        content: What `NodeTreeWriter` stored.
        get_image: Gives a Blender image from its array name, colour space and alpha mode.
        replace_shader: Given a node's type without "ShaderNode", and its inputs, returns the socket
            to use as its output, None to disconnect it, or NotImplemented to keep the node.
    """
    outputs: list[Any] = []  # of each node: its sockets by identifier, or their one replacement

    def resolve_input(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        sockets = outputs[value["node"]]
        return sockets[value["output"]] if isinstance(sockets, dict) else sockets

    *records, output = json.loads(content)
    for record in records:
        inputs = {name: resolve_input(value) for name, value in record["inputs"].items()}
        replacement = replace_shader(record["kind"].removeprefix("ShaderNode"), inputs)
        if replacement is not NotImplemented:
            outputs.append(replacement)
            continue
        node = graph.add_node(record["kind"])
        _write_properties(node, record["properties"])  # first, as they decide which inputs exist
        if "image" in record:
            node.image = get_image(*record["image"])
        if "value" in record:
            node.outputs[0].default_value = record["value"]
        # Blender's inlining leaves a stale input on a node whose operation it has simplified.
        identifiers = {socket.identifier for socket in node.inputs}
        graph.set_inputs(node, {name: inputs[name] for name in inputs if name in identifiers})
        outputs.append({socket.identifier: socket for socket in node.outputs})
    return {name: resolve_input(value) for name, value in output["inputs"].items()}
