"""Maps class and part names to the materials of a scene."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from synth.dataset.discovery import match_classes
from synth.scene.document import Keys
from synth.scene.schema import Entry, Material, Scene, iter_entries
from synth.utils.errors import SynthError, suggest_choice

_CHILD_KEYS = ("children", "one_of")


@dataclass(frozen=True)
class MaterialTarget:
    """A scene entry that has a model, or one named part of that model."""

    entry_keys: Keys
    part: str | None = None

    @property
    def material_keys(self) -> Keys:
        return *self.entry_keys, *(("parts", self.part) if self.part else ()), "material"

    def get_entry(self, scene: Scene) -> Entry:
        node: object = scene
        for key in self.entry_keys:
            node = getattr(node, key) if isinstance(key, str) else node[key]  # type: ignore[index]
        assert isinstance(node, Entry)
        return node

    def get_material(self, scene: Scene) -> Material:
        entry = self.get_entry(scene)
        if not self.part:
            return entry.material
        return entry.parts[self.part].material if self.part in entry.parts else Material()


def _parse_keys(key_path: str) -> Keys:
    return tuple(int(key) if key.isdecimal() else key for key in re.findall(r"\w+", key_path))


def _find_model_targets(keys: Keys, entry: Entry) -> list[MaterialTarget]:
    """Return the entry's model or, for a group, the descendant models that inherit its class."""
    if entry.model:
        return [MaterialTarget(keys)]
    return [
        target
        for child_key in _CHILD_KEYS
        for index, child in enumerate(getattr(entry, child_key))
        if child.class_name is None
        for target in _find_model_targets((*keys, child_key, index), child)
    ]


def _iter_unlabelled_entries(entries: list[Entry], keys: Keys) -> Iterator[tuple[Keys, Entry]]:
    """Yield the entries that have no class and no ancestor with a class."""
    for index, entry in enumerate(entries):
        if entry.class_name is None:
            yield (*keys, index), entry
            for child_key in _CHILD_KEYS:
                children = getattr(entry, child_key)
                yield from _iter_unlabelled_entries(children, (*keys, index, child_key))


def _add_unlabelled_copies(classes: dict[str, list[MaterialTarget]], scene: Scene) -> None:
    """Add to a class the unlabelled entries that share a model and material with it alone.

    Otherwise a detector could distinguish the labelled copies by colour.
    """
    names_by_appearance = defaultdict(set)
    for name, targets in classes.items():
        for entry in (target.get_entry(scene) for target in targets if not target.part):
            names_by_appearance[entry.model, entry.material.model_dump_json()].add(name)
    for keys, entry in _iter_unlabelled_entries(scene.objects, ("objects",)):
        if len(names := names_by_appearance[entry.model, entry.material.model_dump_json()]) == 1:
            classes[min(names)].append(MaterialTarget(keys))


class TargetIndex:
    """The material targets of a scene, by class or part name."""

    def __init__(self, scene: Scene) -> None:
        classes: dict[str, list[MaterialTarget]] = defaultdict(list)
        parts: dict[str, list[MaterialTarget]] = defaultdict(list)
        for key_path, entry in iter_entries(scene.objects):
            if ".parts." in key_path:
                continue
            keys = _parse_keys(key_path)
            if entry.class_name is not None:
                classes[entry.class_name] += _find_model_targets(keys, entry)
            for name, part in entry.parts.items():
                parts[name].append(MaterialTarget(keys, name))
                if part.class_name is not None:
                    classes[part.class_name].append(MaterialTarget(keys, name))
        _add_unlabelled_copies(classes, scene)
        self.by_name: dict[str, list[MaterialTarget]] = {
            name: targets for name, targets in (parts | classes).items() if targets
        }

    def resolve_name(self, query: str) -> str:
        """Return the key in `by_name` of a class or part. A new `CLASS/PART` key is added."""
        names = list(self.by_name)
        class_name, _, part_name = query.partition("/")
        name_index, class_index = match_classes([query, class_name], names)
        if name_index is not None:
            return names[name_index]
        if class_index is None or not part_name.strip():
            raise SynthError(
                f"The scene has no class or part '{query}'. {suggest_choice(query, names)} "
                "Write any other part of a model as CLASS/PART."
            )
        self.by_name[query] = [
            MaterialTarget(target.entry_keys, part_name.strip())
            for target in self.by_name[names[class_index]]
        ]
        return query
