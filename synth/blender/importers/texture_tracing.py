"""Recognises shader inputs that are a factor times an image or a vertex colour."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mathutils import Matrix

from synth.blender.importers.materials import CornerSource
from synth.core.geometry import Floats
from synth.core.mesh import ALPHA_COMPONENT

_COMPONENTS = {"Red": 0, "Green": 1, "Blue": 2}


@dataclass(frozen=True)
class Term:
    """`factor` times the image of `image_node`, times the colour attribute `attribute`."""

    factor: Floats  # (3,); a scalar is repeated
    image_node: Any = None
    uv_source: CornerSource | None = None
    attribute: str | None = None  # "" is the default one
    component: int | None = None  # the RGBA index that is read, or None for RGB
    cutoff: float | None = None  # the result is 0 below it, and 1 otherwise

    @property
    def is_constant(self) -> bool:
        return self.image_node is None and self.attribute is None


def get_source_node(socket: Any) -> Any:
    """Return the node that is linked to an input socket, or None."""
    return socket.links[0].from_node if socket.is_linked else None


def find_upstream_nodes(socket: Any) -> list[Any]:
    """Return the nodes that an input socket depends on, nearest first."""
    nodes = [get_source_node(socket)] if socket.is_linked else []
    for node in nodes:
        sources = dict.fromkeys(map(get_source_node, node.inputs))
        nodes += [source for source in sources if source and source not in nodes]
    return nodes


def _get_enabled_inputs(node: Any) -> list[Any]:
    return [socket for socket in node.inputs if socket.enabled]


def _convert_to_rgb(value: Any) -> Floats:
    return np.resize(np.array(value, float), 3)


def _trace_uvs(socket: Any, matrix: Floats) -> CornerSource | None:
    """Follow a vector input through constant Mapping nodes; `matrix` is what follows it."""
    node = get_source_node(socket)
    if node is None or node.type == "UVMAP" or socket.links[0].from_socket.identifier == "UV":
        return CornerSource.from_uv_layer(getattr(node, "uv_map", ""), matrix[:2, [0, 1, 3]])
    if node.type != "MAPPING" or node.vector_type not in ("POINT", "TEXTURE"):
        return None
    if not node.inputs[0].is_linked or any(socket.is_linked for socket in node.inputs[1:]):
        return None
    mapping = Matrix.LocRotScale(*(socket.default_value for socket in node.inputs[1:4]))
    if node.vector_type == "TEXTURE":
        mapping.invert_safe()
    return _trace_uvs(node.inputs[0], matrix @ np.array(mapping))


def _multiply_terms(first: Term | None, second: Term | None) -> Term | None:
    if not (first and second) or first.cutoff is not None or second.cutoff is not None:
        return None
    factor = first.factor * second.factor
    if second.image_node or first.is_constant:
        first, second = second, first
    if second.is_constant:
        return replace(first, factor=factor)
    if second.image_node or first.attribute is not None or first.component != second.component:
        return None
    return replace(first, factor=factor, attribute=second.attribute)


def _trace_math(node: Any) -> Term | None:
    first, second = node.inputs[:2]
    if node.operation == "MULTIPLY":
        return _multiply_terms(trace_input(first), trace_input(second))
    inner = get_source_node(second)
    if node.operation == "ROUND":
        cutoff = 0.5
    elif node.operation == "GREATER_THAN" and not inner:
        cutoff = float(np.nextafter(second.default_value, 1))
    elif (  # 1 - (x < cutoff), as Blender's importers write it
        (node.operation, getattr(inner, "operation", None)) == ("SUBTRACT", "LESS_THAN")
        and first.default_value == 1
        and not (first.is_linked or inner.inputs[1].is_linked)
    ):
        first, cutoff = inner.inputs[0], inner.inputs[1].default_value
    else:
        return None
    term = trace_input(first)
    return replace(term, cutoff=cutoff) if term and term.cutoff is None else None


def trace_input(socket: Any) -> Term | None:
    """Return the value of an input socket as a term, or None if it has no such form."""
    if (node := get_source_node(socket)) is None:
        return Term(_convert_to_rgb(socket.default_value))
    output = socket.links[0].from_socket
    component = ALPHA_COMPONENT if output.identifier == "Alpha" else None
    if node.type in ("RGB", "VALUE"):
        return Term(_convert_to_rgb(output.default_value))
    if node.type == "TEX_IMAGE" and node.image and node.projection == "FLAT":
        source = _trace_uvs(node.inputs[0], np.eye(4))
        return Term(np.ones(3), node, source, component=component) if source else None
    if node.type == "VERTEX_COLOR":
        return Term(np.ones(3), attribute=node.layer_name, component=component)
    if node.type == "ATTRIBUTE" and node.attribute_type == "GEOMETRY":
        return Term(np.ones(3), attribute=node.attribute_name, component=component)
    if node.type == "SEPARATE_COLOR" and node.mode == "RGB":
        term = trace_input(node.inputs[0])
        component = _COMPONENTS[output.identifier]
        if term and term.component is None:
            return replace(
                term, factor=_convert_to_rgb(term.factor[component]), component=component
            )
    if node.type == "MATH":
        return _trace_math(node)
    if node.type == "MIX" and (node.data_type, node.blend_type) == ("RGBA", "MULTIPLY"):
        weight, first, second = _get_enabled_inputs(node)
        if not weight.is_linked and weight.default_value == 1:
            return _multiply_terms(trace_input(first), trace_input(second))
    return None


def estimate_input(socket: Any, max_depth: int = 6) -> Floats:
    """Return a typical RGB value of an input, from the constants within `max_depth` links."""
    if (node := get_source_node(socket)) is None:
        return _convert_to_rgb(socket.default_value)
    if node.type in ("RGB", "VALUE"):
        return _convert_to_rgb(node.outputs[0].default_value)
    if node.type == "VALTORGB":
        colours = [node.color_ramp.evaluate(position)[:3] for position in np.linspace(0, 1, 16)]
        return np.asarray(np.mean(colours, axis=0))
    inputs = _get_enabled_inputs(node) if max_depth else []
    if inputs and node.type == "MIX" and node.blend_type == "MIX":
        weight, first, second = (estimate_input(entry, max_depth - 1) for entry in inputs)
        return np.asarray(first + (second - first) * weight.clip(0, 1))
    colours = [estimate_input(entry, max_depth - 1) for entry in inputs if entry.type == "RGBA"]
    return np.asarray(np.mean(colours, axis=0)) if colours else np.full(3, 0.5)
