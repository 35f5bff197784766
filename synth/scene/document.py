"""YAML files parsed as text, with line numbers. It does not import the schema, which is slow."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from augment.bounded_parsing import BoundedLoader, LimitError, read_limited_bytes, suggest_yaml_fix
from synth.utils.errors import SynthError

Keys = tuple[str | int, ...]

NULL_TAG = "tag:yaml.org,2002:null"
_KEPT_TAGS = (NULL_TAG, "tag:yaml.org,2002:merge")


class TextLoader(BoundedLoader):
    """Loads scalars as strings. YAML's implicit types would alter the classes `010` and `no`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0] in _KEPT_TAGS]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                problem = f"the key '{key.value}' appears twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return node


class Document:
    """A parsed YAML file with line numbers. Every scalar is a string or None."""

    def __init__(self, path: Path) -> None:
        try:
            loader = TextLoader(read_limited_bytes(path))
            self._root = loader.get_single_node()
            self.content: Any = self._root and loader.construct_document(self._root)
        except LimitError as error:
            raise SynthError(f"{path}: {error}. Simplify it, or name another file.") from None
        except yaml.MarkedYAMLError as error:
            raise SynthError(_describe_yaml_error(path, error)) from None
        except yaml.YAMLError:
            raise SynthError(f"{path}: not UTF-8 text. Save it as UTF-8 YAML.") from None

    def find_line_number(self, keys: Sequence[str | int]) -> int:
        """Return the line number of the deepest existing key on the path `keys`."""
        node = self._root
        line = 0
        for key in keys:
            if isinstance(node, yaml.MappingNode):
                matches = [pair for pair in node.value if pair[0].value == key]
            elif isinstance(node, yaml.SequenceNode) and isinstance(key, int):
                matches = [(item, item) for item in node.value[key : key + 1]]
            else:
                matches = []
            if not matches:
                break
            key_node, node = matches[-1]
            line = key_node.start_mark.line
        return line + 1

    def iter_scalars(self) -> Iterator[tuple[Keys, yaml.ScalarNode]]:
        """Yield each scalar value with the keys that lead to it, in the file's order."""
        stack: list[tuple[Keys, Any]] = [((), self._root)]
        while stack:
            keys, node = stack.pop()
            if isinstance(node, yaml.ScalarNode):
                yield keys, node
            elif isinstance(node, yaml.MappingNode):
                # Construction has inlined each merge (<<), before the keys that override it.
                children = {key.value: child for key, child in node.value}
                stack += [((*keys, key), children[key]) for key in reversed(children)]
            elif isinstance(node, yaml.SequenceNode):
                stack += reversed([((*keys, i), child) for i, child in enumerate(node.value)])


def _describe_yaml_error(path: Path, error: yaml.MarkedYAMLError) -> str:
    line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
    return f"{path}{line}: not valid YAML: {error.problem}. {suggest_yaml_fix(error)}"
