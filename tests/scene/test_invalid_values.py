"""Unknown keys, empty values and wrong types, at every key of the schema."""

import json
import pickle
import re
import time
from typing import get_args, get_origin

import pytest
import yaml
from pydantic import BaseModel

from synth import SynthError
from synth.scene.loader import PATH_KEYS, load_scene
from synth.scene.schema import Scene, iter_entries

PLACEHOLDER = "PLACEHOLDER"
WRONG_VALUES = ["[]", "{}", "[[]]", "[null]", "{null: 1}", "{a: {b: c}}", "''", "null", "-1", "inf"]


def iter_sections(annotation=Scene, keys=()):
    """Yield the keys that lead to each section, with its class, through one level of children."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield keys, annotation
        for name, field in annotation.model_fields.items():
            if len(keys) < 3 or name not in ("children", "one_of"):
                yield from iter_sections(field.annotation, (*keys, field.alias or name))
    elif get_origin(annotation) in (list, dict):
        key = 0 if get_origin(annotation) is list else "bolt*"
        yield from iter_sections(get_args(annotation)[-1], (*keys, key))
    else:
        for argument in get_args(annotation):
            yield from iter_sections(argument, keys)


SECTIONS = dict(iter_sections())
each_section = pytest.mark.parametrize("keys", SECTIONS, ids=lambda keys: ".".join(map(str, keys)))


def list_keys(section):
    return [field.alias or name for name, field in section.model_fields.items()]


def load_text(directory, text):
    (directory / "scene.yaml").write_text(text)
    return load_scene(directory / "scene.yaml")


def load_with_value(directory, keys, value_text):
    """Load a minimal scene that has the YAML `value_text` under the nested `keys`."""
    value = PLACEHOLDER
    for key in reversed(keys):
        value = [{"class": "a", "model": "a.stl"} | value] if key == 0 else {key: value}
    text = yaml.safe_dump({"objects": [{"class": "a", "model": "a.stl"}]} | value)
    return load_text(directory, text.replace(PLACEHOLDER, value_text))


def test_section_list_includes_parts_and_nested_entries():
    assert ("objects", 0, "one_of", 0, "parts", "bolt*", "material") in SECTIONS
    assert ("camera", "intrinsics") in SECTIONS


@each_section
def test_section_with_misspelt_key_suggests_valid_key(tmp_path, keys):
    key = max(list_keys(SECTIONS[keys]), key=len)
    with pytest.raises(
        SynthError, match=rf"line \d+: \S*{key}x: unknown key. Did you mean '{key}'"
    ):
        load_with_value(tmp_path, (*keys, f"{key}x"), "1")


@each_section
def test_section_with_text_value_lost_to_comment_is_refused(tmp_path, keys):
    for key in {"class", "hsv", *PATH_KEYS}.intersection(list_keys(SECTIONS[keys])):
        with pytest.raises(SynthError, match=rf"line \d+: \S*{key}: .* is empty.* # needs quotes"):
            load_with_value(tmp_path, (*keys, key), "#ff0000")


@pytest.mark.parametrize("value_text", ["", "null", "# unset"])
@pytest.mark.parametrize(
    "keys",
    [
        ("samples",),
        ("objects", 0, "units"),
        ("objects", 0, "count"),
        ("objects", 0, "material", "hsv"),
        ("camera", "calibration"),
    ],
)
def test_optional_key_without_value_loads_as_absent(tmp_path, keys, value_text):
    expected = load_text(tmp_path, "objects: [{class: a, model: a.stl}]")
    assert load_with_value(tmp_path, keys, value_text).model_dump() == expected.model_dump()


@each_section
def test_section_with_wrong_type_loads_or_raises_synth_error(tmp_path, keys):
    for key in list_keys(SECTIONS[keys]):
        for value_text in WRONG_VALUES:
            try:
                assert load_with_value(tmp_path, (*keys, key), value_text).class_names
            except SynthError as error:
                assert "scene.yaml" in str(error)


@pytest.mark.parametrize("keys", [("objects", 0), ("objects", 0, "parts", "bolt*")])
@pytest.mark.parametrize("value_text", ["", "''", "' '", "#8 screw"])
def test_class_without_name_is_refused(tmp_path, keys, value_text):
    with pytest.raises(SynthError, match=re.escape("'class' is empty. A name that starts with #")):
        load_with_value(tmp_path, (*keys, "class"), value_text)


def test_class_with_quoted_number_sign_is_kept(tmp_path):
    assert load_with_value(tmp_path, ("objects", 0, "class"), "'#8 screw'").class_names == [
        "#8 screw"
    ]


def test_class_with_unquoted_number_sign_is_refused(tmp_path):
    entry = "- class: screw %s\n  model: a.stl\n"
    with pytest.raises(SynthError, match=r"line 2.*Quote it, as in class: 'screw #8'"):
        load_text(tmp_path, "objects:\n" + entry % "#8")
    scene = load_text(tmp_path, "objects:\n" + entry % "# short" + entry % "# long")
    assert scene.class_names == ["screw"]


def test_explicit_null_cancels_merged_key(tmp_path):
    text = "objects: [&a {class: a, model: a.stl, count: 3}, {<<: *a, count: null}]"
    assert [entry.count for entry in load_text(tmp_path, text).objects] == [(3, 3), None]


@pytest.mark.parametrize("value_text", ["null", "~"])
def test_entry_with_null_class_is_scenery(tmp_path, value_text):
    text = f"objects: [{{class: a, model: a.stl}}, {{class: {value_text}, model: table.stl}}]"
    assert load_text(tmp_path, text).class_names == ["a"]


def test_children_at_depth_limit_load_and_deeper_ones_are_refused(tmp_path):
    def load_nested(depth):
        leaf = "{class: a, model: a.stl}"
        return load_text(
            tmp_path, "objects: [" + "{children: [" * depth + leaf + "]}" * depth + "]"
        )

    scene = load_nested(48)
    assert len(list(iter_entries(scene.objects))) == 49
    assert pickle.loads(pickle.dumps(scene)) == scene
    assert json.loads(scene.model_dump_json())["objects"][0]["children"]
    with pytest.raises(SynthError, match="100 levels"):
        load_nested(49)


@pytest.mark.parametrize(
    ("entry", "message"), [("{class: a, model: a}", "5000 models"), ("{modl: a}", "unknown key")]
)
def test_aliases_just_under_limit_are_refused_within_2_s(tmp_path, entry, message):
    lines = ["objects:", f"- &a0 {entry}"]
    for level in (1, 2, 3):
        lines.append(f"- &a{level} {{children: [{f'*a{level - 1}, ' * 32}]}}")
    start_s = time.thread_time()
    with pytest.raises(SynthError, match=message):
        load_text(tmp_path, "\n".join(lines))
    assert time.thread_time() - start_s < 2
