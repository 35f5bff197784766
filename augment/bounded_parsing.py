"""YAML, JSON and XML parsing with limits on size, nesting depth and alias expansion.

`synth` parses its settings files with this module too, since `augment` cannot import `synth`.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

MAX_DEPTH = 100
MAX_VALUES = 200_000
MAX_CHARACTERS = 10_000_000

_DEPTH_MESSAGE = f"it is nested over {MAX_DEPTH} levels deep, which is the limit"
# libyaml emits events about 20 times as fast, but PyYAML can be built without it.
_FAST_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


class LimitError(ValueError):
    """A file exceeds a limit. The message is a clause to follow the file's name."""


@dataclass(slots=True)
class _ExpandedSize:
    """The size of a YAML node once each alias in it is replaced by its anchor's value."""

    value_count: int = 1
    character_count: int = 0
    depth: int = 0


def read_limited_bytes(path: Path, max_megabytes: int = 1) -> bytes:
    """Return the file's content. Raises `LimitError` if it is over `max_megabytes`."""
    max_bytes = max_megabytes * 2**20
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise LimitError(f"it is over {max_megabytes} MB, which is the limit")
    return content


def _validate_events(events: Iterable[Any]) -> None:
    """Raise `LimitError` at the first event of a YAML document that exceeds a limit."""
    anchors: dict[str, _ExpandedSize | None] = {}  # None until the anchored collection ends
    stack: list[tuple[str | None, _ExpandedSize]] = [(None, _ExpandedSize())]
    for event in events:
        anchor = getattr(event, "anchor", None)
        if isinstance(event, yaml.ScalarEvent):
            size = _ExpandedSize(character_count=len(event.value))
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(stack) > MAX_DEPTH:
                raise LimitError(_DEPTH_MESSAGE)
            stack.append((anchor, _ExpandedSize(depth=1)))
            if anchor:
                anchors[anchor] = None
            continue
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = stack.pop()
        elif isinstance(event, yaml.AliasEvent):
            # The composer reports an undefined alias.
            aliased_size = anchors.get(event.anchor or "", _ExpandedSize())
            if aliased_size is None:
                raise LimitError(
                    f"the alias *{anchor} refers to a value that contains it, so it exceeds the "
                    f"limit of {MAX_DEPTH} levels of nesting"
                )
            size = aliased_size
        else:  # the start or end of a document
            stack = [(None, _ExpandedSize(value_count=0))]
            continue
        if anchor:
            anchors[anchor] = size
        parent = stack[-1][1]
        parent.value_count += size.value_count
        parent.character_count += size.character_count
        parent.depth = max(parent.depth, size.depth + 1)
        if len(stack) - 1 + size.depth > MAX_DEPTH:
            raise LimitError(_DEPTH_MESSAGE)
        if parent.value_count > MAX_VALUES or parent.character_count > MAX_CHARACTERS:
            raise LimitError(
                f"with its aliases (*name) expanded it holds over {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters, which is the limit"
            )


class BoundedLoader(yaml.SafeLoader):
    """A safe loader that checks the limits before it builds any node."""

    def __init__(self, stream: str | bytes) -> None:
        try:
            _validate_events(yaml.parse(stream, _FAST_LOADER))
        except yaml.YAMLError as error:
            if "maximum nesting depth" in str(error):  # libyaml reads ahead of its events
                raise LimitError(_DEPTH_MESSAGE) from None
            # The two parsers accept slightly different texts, and this class uses PyYAML's own.
            # If that one fails too, loading reports the error on reaching it.
            with suppress(yaml.YAMLError):
                _validate_events(yaml.parse(stream, yaml.BaseLoader))
        super().__init__(stream)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError, KeyError, IndexError, AttributeError:
            # PyYAML lets these escape for a value such as `!!int abc` or `2026-13-45`.
            problem = f"'{node.value}' is not a valid {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def suggest_yaml_fix(error: yaml.MarkedYAMLError) -> str:
    """Return a sentence with the likely fix for a syntax error."""
    problem = str(error.problem)
    mark = error.problem_mark
    lines = (mark.buffer or "").splitlines() if mark else []
    # A key that lost its space continues the scalar, so the error comes a line later.
    for index in range(max(mark.line - 1, 0), min(mark.line + 1, len(lines))) if mark else ():
        if "\xa0" in lines[index]:
            return f"Line {index + 1} has a no-break space: retype it as an ordinary space."
    if "'\\t'" in problem:
        return "YAML allows no tabs: use spaces."
    if "'`'" in problem:
        return "Remove the Markdown fence (```)."
    if "escape" in problem or "hexadecimal" in problem:
        return "Put Windows paths in single quotes, or use forward slashes."
    if error.context_mark:
        return f"Check indentation, brackets and quotes from line {error.context_mark.line + 1}."
    return "Check the indentation of that line and the one before it."


def parse_json(text: str | bytes) -> Any:
    """Return the parsed value. Raises `LimitError`, or `ValueError` for invalid JSON."""
    try:
        root = json.loads(text)
    except RecursionError:
        raise LimitError(_DEPTH_MESSAGE) from None
    level = [root]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    if any(isinstance(value, dict | list) for value in level):
        raise LimitError(_DEPTH_MESSAGE)
    return root


class _BoundedTreeBuilder(ElementTree.TreeBuilder):
    _depth = 0
    _element_count = 0

    def start(self, tag: Any, attributes: Any, /) -> Any:
        self._depth += 1
        self._element_count += 1
        if self._depth > MAX_DEPTH:
            raise LimitError(_DEPTH_MESSAGE)
        if self._element_count > MAX_VALUES:
            raise LimitError(f"it holds over {MAX_VALUES:,} values, which is the limit")
        return super().start(tag, attributes)

    def end(self, tag: Any, /) -> Any:
        self._depth -= 1
        return super().end(tag)


def parse_xml(text: str) -> ElementTree.Element:
    """Return the root element. Raises `LimitError`, or `ParseError` for invalid XML."""
    if "<!ENTITY" in text:
        raise LimitError("it declares an XML entity, which can expand without limit")
    return ElementTree.fromstring(text, ElementTree.XMLParser(target=_BoundedTreeBuilder()))
