"""Edits scene files while preserving their comments, anchors and layout."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from synth.scene.document import Keys, TextLoader
from synth.scene.loader import PATH_KEYS
from synth.utils.errors import SynthError
from synth.utils.output_paths import remove_signature, sign_output

Edit = tuple[int, int, str]  # the span to replace, and its new text

_MAX_PASSES = 6


class _Alias(yaml.ScalarNode):
    target: Any


class _LayoutLoader(TextLoader):
    """Keeps each alias as a separate node, with its own position in the text."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        alias = _Alias("alias", f"*{event.anchor}", event.start_mark, event.end_mark)
        alias.target = node
        return alias if isinstance(event, yaml.AliasEvent) else node


def _resolve_alias(node: Any) -> Any:
    return node.target if isinstance(node, _Alias) else node


def _find_pair(mapping: Any, key: str | int) -> Any:
    return next((pair for pair in mapping.value if pair[0].value == key), None)


def _find_child(node: Any, key: str | int) -> Any:
    """Return the child node at `key`, following aliases and merges, or None."""
    if isinstance(key, int):
        return _resolve_alias(node.value[key])
    if pair := _find_pair(node, key):
        return _resolve_alias(pair[1])
    merged = _resolve_alias(pair[1]) if (pair := _find_pair(node, "<<")) else None
    bases = merged.value if isinstance(merged, yaml.SequenceNode) else filter(None, [merged])
    return next(filter(None, (_find_child(_resolve_alias(base), key) for base in bases)), None)


def _find_end_index(node: Any) -> int:
    """Return the end of the node's text. A block's end mark would include trailing comments."""
    if isinstance(node, yaml.ScalarNode) or node.flow_style:
        return int(node.end_mark.index)
    last = node.value[-1]
    return _find_end_index(last[1] if isinstance(last, tuple) else last)


def format_flow_yaml(value: Any) -> str:
    """Return `value` as one line of YAML, with quotes only where the syntax requires them."""
    if isinstance(value, dict):
        pairs = (": ".join(map(format_flow_yaml, pair)) for pair in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(format_flow_yaml, value))}]"
    if value is None:
        return "null"
    is_plain = re.fullmatch(r"-?[\w./][\w./+-]*", text := str(value)) and text.lower() != "null"
    return text if is_plain else "'" + text.replace("'", "''") + "'"


def _get_nested_value(content: Any, keys: Keys) -> Any:
    for key in keys:
        content = content[key] if isinstance(key, int) else (content or {}).get(key)
    return content


def _make_replacement(text: str, key: Any, old: Any, value: Any, newline: str) -> Edit:
    """Return the edit that replaces the node `old`, keeping its anchor and inner comments."""
    start, end = key.end_mark.index, _find_end_index(old)
    anchor = re.match(r"(&\S+)?", text[old.start_mark.index :])
    assert anchor
    if old.start_mark.line == key.start_mark.line and "\n" not in text[start:end]:
        return old.start_mark.index, end, f"{anchor[0]} {format_flow_yaml(value)}".lstrip()
    line_break = newline + " " * (key.start_mark.column + 2)
    comments = re.findall(r"(?<=\s)#[^\r\n]*", text[start:end])
    comment_text = "".join(f" {comment}{line_break}" for comment in comments)
    return start, end, f":{comment_text} " + f"{anchor[0]} {format_flow_yaml(value)}".lstrip()


def _make_insertion(text: str, mapping: Any, key: str | int, value: Any, newline: str) -> Edit:
    pair = f"{format_flow_yaml(key)}: {format_flow_yaml(value)}"
    if not mapping.value:
        return _find_end_index(mapping) - 1, _find_end_index(mapping), pair + "}"
    last_key, last = _find_pair(mapping, "model") or mapping.value[-1]
    if mapping.flow_style:
        return _find_end_index(last), _find_end_index(last), f", {pair}"
    line_end = re.compile(r"[\r\n]|\Z").search(text, _find_end_index(last))
    assert line_end
    return line_end.start(), line_end.start(), newline + " " * last_key.start_mark.column + pair


def _iter_edits(text: str, node: Any, keys: Keys, old: Any, new: Any) -> Iterator[Edit]:
    """Yield the edits that change the value at `keys` under `node` from `old` to `new`."""
    key = keys[0]
    newline = "\r\n" if "\r\n" in text else "\n"
    if keys[1:] and (child := _find_child(node, key)):
        yield from _iter_edits(text, child, keys[1:], old, new)
        return
    for child_key in reversed(keys[1:]):
        new = {child_key: new}
    if isinstance(key, int):
        item = node.value[key]
        yield item.start_mark.index, _find_end_index(item), format_flow_yaml(new)
    elif not (pair := _find_pair(node, key)):
        yield _make_insertion(text, node, key, new, newline)
    elif isinstance(pair[1], yaml.MappingNode) and old.keys() <= new.keys():
        for name in new:
            if format_flow_yaml(old.get(name)) != format_flow_yaml(new[name]):
                yield from _iter_edits(text, pair[1], (name,), old.get(name), new[name])
    else:
        yield _make_replacement(text, pair[0], pair[1], new, newline)


def parse_scene_text(text: str) -> Any:
    return yaml.load(text, TextLoader)


def set_yaml_values(text: str, values: Mapping[Keys, Any]) -> str | None:
    """Return `text` with `values` set, or None if an alias joins two conflicting values.

    Changing an anchored value also changes its aliases, so the next pass expands those.
    """
    for _ in range(_MAX_PASSES):
        content = parse_scene_text(text)
        root = yaml.compose(text, _LayoutLoader)
        edits: dict[Edit, None] = {}
        for keys, new in values.items():
            old = _get_nested_value(content, keys)
            if (old or new) and format_flow_yaml(old) != format_flow_yaml(new):
                edits |= dict.fromkeys(_iter_edits(text, root, keys, old, new))
        if not edits:
            return text
        pieces = []
        cursor = 0
        applied = set()
        for start, end, new_text in sorted(edits, key=lambda edit: edit[0]):
            # Two edits of one value or one new key would be invalid YAML: defer the second.
            edit_key = start, new_text.partition(":")[0]
            if start >= cursor and edit_key not in applied:
                pieces += [text[cursor:start], new_text]
                cursor = end
                applied.add(edit_key)
        text = "".join(pieces) + text[cursor:]
    return None


def _walk_values(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    yield keys, node
    if isinstance(node, dict | list):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk_values(value, (*keys, key))


def _rebase_paths(content: Any, source_directory: Path, target_directory: Path) -> dict[Keys, str]:
    """Return each existing relative path in `content`, made relative to `target_directory`."""
    rebased = {}
    for keys, value in _walk_values(content):
        name = next((key for key in reversed(keys) if isinstance(key, str)), None)
        if name in PATH_KEYS and isinstance(value, str):
            original_path = Path(value.replace("\\", "/"))
            if not original_path.is_absolute() and (source_directory / original_path).exists():
                path = os.path.normpath(source_directory / original_path)
                with suppress(ValueError):  # on Windows, no relative path leads to another drive
                    path = os.path.relpath(path, target_directory)
                rebased[keys] = Path(path).as_posix()
    return rebased


def apply_material_edits(
    scene_path: Path, output_path: Path, materials: Mapping[Keys, Mapping[str, Any]]
) -> bytes:
    """Return the scene file with `materials` merged in, and its paths valid at `output_path`."""
    original = remove_signature(scene_path.read_bytes())
    encoding = json.detect_encoding(original)
    text = original.decode(encoding)
    content = parse_scene_text(text)
    values: dict[Keys, Any] = {
        keys: value for keys, value in _walk_values(content) if keys[-1:] == ("material",)
    }
    # An entry that merges another would inherit a material that is added to the other.
    for keys, value in _walk_values(content):
        if isinstance(value, dict) and "model" in value:
            values.setdefault((*keys, "material"), {})
    for keys, changes in materials.items():
        values[keys] = {**values.get(keys, {}), **changes}
    paths = {}
    source_directory = scene_path.parent.resolve()
    target_directory = output_path.parent.resolve()
    if source_directory != target_directory:
        paths = _rebase_paths(content, source_directory, target_directory)
    # The first use of a path holds its anchor, and changing that alone keeps the aliases.
    first_uses = {path: keys for keys, path in reversed(paths.items())}
    text = set_yaml_values(text, {keys: path for path, keys in first_uses.items()}) or text
    if (edited_text := set_yaml_values(text, values | paths)) is None:
        raise SynthError(
            f"{scene_path}: one entry is reused through an alias (*name), but needs different "
            "colours. Replace each alias with a copy of the entry."
        )
    return edited_text.encode(encoding)


def sign_scene(content: bytes) -> bytes:
    """Return a scene file as UTF-8, with the comment that lets `synth match` replace it."""
    text = content.decode(json.detect_encoding(content))
    return sign_output((text if text.endswith("\n") else f"{text}\n").encode(), "match")
