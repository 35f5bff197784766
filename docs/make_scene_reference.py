"""Writes scene-reference.md from the schema: python docs/make_scene_reference.py"""

import json
from pathlib import Path

from synth.scene.schema import build_json_schema

PAGE = Path(__file__).with_name("scene-reference.md")
INTRODUCTION = """# Scene reference

Every key of a scene file. Lengths are metres, angles are degrees and Z is up. Where a default is
`[low, high]`, give one number or such a range, and each frame draws evenly from it.
[Scenes](scenes.md) shows how the keys work together.

<!-- Generated from the schema by make_scene_reference.py. -->
"""


def _forms(node):
    """The schema and all the alternatives and items within it."""
    yield node
    inner = [*node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")]
    for one in inner:
        if isinstance(one, dict):
            yield from _forms(one)


def _shown(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return f"{value:g}" if isinstance(value, float) else json.dumps(value).strip('"')


def _table(path, section, definitions, done):
    yield f"\n## {f'`{path}`' if path else 'Top level'}\n"
    if path and "description" in section:
        yield " ".join(section["description"].split()) + "\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    inner = []
    for key, field in section["properties"].items():
        forms = list(_forms(field))
        meaning = " ".join(field.get("description", "").split())
        if choices := [
            one for form in forms for one in form.get("enum", ()) if one and one != "off"
        ]:
            meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
        default = field.get("default")
        default = (
            "" if default in (None, []) or isinstance(default, dict) else f"`{_shown(default)}`"
        )
        if key in section.get("required", ()):
            default = "required"
        yield f"| `{key}` | {default} | {meaning} |"
        for name in (form["$ref"].split("/")[-1] for form in forms if "$ref" in form):
            if name not in done:
                done.add(name)
                inner.append((f"{path}.{key}".lstrip("."), definitions[name]))
    for inner_path, definition in inner:
        yield from _table(inner_path, definition, definitions, done)


def reference():
    schema = json.loads(json.dumps(build_json_schema()))
    return INTRODUCTION + "\n".join(_table("", schema, schema["$defs"], set())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8", newline="\n")
