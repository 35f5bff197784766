"""Migrates a scene stored by an earlier synth version to the current schema."""

from typing import Any, get_args, get_origin

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from synth.scene.schema import Scene


def fill_defaults(node: Any, annotation: Any = Scene) -> Any:
    """Return a copy of a dumped scene in which each absent key has its default value."""
    arguments = get_args(annotation)
    if get_origin(annotation) is list and isinstance(node, list):
        return [fill_defaults(child, arguments[0]) for child in node]
    if get_origin(annotation) is dict and isinstance(node, dict):
        return {key: fill_defaults(child, arguments[1]) for key, child in node.items()}
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not isinstance(node, dict):
            return node
        filled = dict(node)
        for name, field in annotation.model_fields.items():
            if (key := field.alias or name) in node:
                filled[key] = fill_defaults(node[key], field.annotation)
            elif not field.is_required():
                # Validation normalises a default as it did in the dump: 1 becomes [1, 1].
                default = field.get_default(call_default_factory=True)
                validated = TypeAdapter(field.rebuild_annotation()).validate_python(default)
                filled[key] = to_jsonable_python(validated, by_alias=True)
        return filled
    for argument in arguments:  # the members of a union, or the type within `Annotated`
        node = fill_defaults(node, argument)
    return node
