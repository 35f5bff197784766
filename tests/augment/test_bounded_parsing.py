import json
import time

import numpy as np
import pytest
import yaml

from augment import RecipeError, bounded_parsing, load_recipe
from augment.bounded_parsing import MAX_DEPTH, BoundedLoader, LimitError, parse_json, parse_xml
from synth import SynthError
from synth.dataset.data_config import read_data_config
from synth.imaging.calibration_io import read_calibration
from synth.scene import editor
from synth.scene.loader import load_scene

READERS = [load_scene, read_data_config, read_calibration, load_recipe]


def make_alias_chain(template, level_count, repeat_count):
    """Return YAML in which each anchor holds `repeat_count` aliases of the one before."""
    lines = ["a0: &a0 {x: 1}"]
    for level in range(1, level_count):
        aliases = ", ".join([f"*a{level - 1}"] * repeat_count)
        lines.append(f"a{level}: &a{level} {template % aliases}")
    return "\n".join(lines) + "\n"


OVERSIZED = {
    "aliases": (make_alias_chain("[%s]", 12, 10), "200,000 values"),
    "merges": (make_alias_chain("{<<: [%s]}", 40, 2), "200,000 values"),
    "long_string": (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "10,000,000 characters"),
    "alias_depth": (make_alias_chain("[%s]", 300, 1), "100 levels"),
    "self_reference": ("objects: &a [{children: *a}]", "100 levels"),
    "self_merge": ("names: &a {<<: *a}", "100 levels"),
    "brackets": ("objects: " + "[" * 1000 + "]" * 1000, "100 levels"),
    "unclosed_brackets": ("objects: " + "[" * 500_000, "100 levels"),
    "block_sequences": ("- " * 1000 + "x", "100 levels"),
    "json": ('{"transform": ' * 1000 + "1" + "}" * 1000, "100 levels"),
    "json_beyond_recursion_limit": ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "100 levels"),
    "aliases_after_padding": (
        "pad:\n" + "- 1\n" * 100_000 + make_alias_chain("[%s]", 12, 10),
        "200,000 values",
    ),
    "bytes": ("#" * 5_000_000, "MB"),
}


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("name", OVERSIZED)
def test_reader_over_limit_names_file_and_limit_within_2_s(tmp_path, read, name):
    text, limit = OVERSIZED[name]
    (tmp_path / "input.yaml").write_text(text)
    start_s = time.thread_time()
    with pytest.raises((SynthError, RecipeError), match=rf"input\.yaml.*{limit}"):
        read(tmp_path / "input.yaml")
    assert time.thread_time() - start_s < 2


def test_editor_with_nested_aliases_raises_limit_error():
    with pytest.raises(LimitError):
        editor.set_yaml_values(OVERSIZED["aliases"][0], {})


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("<a>" * 100_000 + "</a>" * 100_000, "100 levels"),
        ("<a>" + "<b/>" * 300_000 + "</a>", "200,000 values"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "XML entity"),
    ],
    ids=["depth", "elements", "entity"],
)
def test_calibration_xml_over_limit_is_refused(tmp_path, text, limit):
    (tmp_path / "camera.xml").write_text(text)
    with pytest.raises(SynthError, match=rf"camera\.xml.*{limit}"):
        read_calibration(tmp_path / "camera.xml")


@pytest.mark.parametrize("read", [load_scene, read_data_config, load_recipe])
@pytest.mark.parametrize("value", ["!!int abc", "!!bool abc", "!!timestamp abc", "!!float ''"])
def test_reader_with_invalid_tagged_value_names_file(tmp_path, read, value):
    (tmp_path / "input.yaml").write_text(f"names: {value}")
    with pytest.raises((SynthError, RecipeError), match=r"input\.yaml.*is not a valid"):
        read(tmp_path / "input.yaml")


@pytest.mark.parametrize(
    ("parse", "opening", "closing"),
    [
        (lambda text: yaml.load(text, BoundedLoader), "[", "]"),
        (parse_json, "[", "]"),
        (parse_xml, "<a>", "</a>"),
    ],
    ids=["yaml", "json", "xml"],
)
def test_parser_accepts_max_depth_and_no_more(parse, opening, closing):
    assert len(parse(opening * MAX_DEPTH + closing * MAX_DEPTH)) == 1
    with pytest.raises(LimitError):
        parse(opening * (MAX_DEPTH + 1) + closing * (MAX_DEPTH + 1))


def count_values(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count_values, value.values()))
    return 1 + sum(map(count_values, value)) if isinstance(value, list) else 1


@pytest.mark.parametrize("seed", range(20))
def test_loader_counts_random_aliased_tree_as_its_expansion(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    values = ["leaf"]
    for _ in range(8):
        children = [values[index] for index in rng.integers(len(values), size=3)]
        values.append(children if rng.random() < 0.5 else dict(zip("abc", children, strict=True)))
    text = yaml.safe_dump(values)
    assert "*id" in text
    value_count = count_values(json.loads(json.dumps(values)))
    monkeypatch.setattr(bounded_parsing, "MAX_VALUES", value_count)
    assert yaml.load(text, BoundedLoader) == values
    monkeypatch.setattr(bounded_parsing, "MAX_VALUES", value_count - 1)
    with pytest.raises(LimitError):
        yaml.load(text, BoundedLoader)


@pytest.mark.parametrize("read", [load_scene, read_data_config, read_calibration])
@pytest.mark.parametrize(
    ("text", "cause"),
    [("a:\xa01\nb: 2", "Line 1 has a no-break space"), ("```yaml\na: 1\n```", "Markdown fence")],
)
def test_reader_with_pasted_text_names_cause(tmp_path, read, text, cause):
    (tmp_path / "input.yaml").write_text(text, "utf-8")
    with pytest.raises(SynthError, match=cause):
        read(tmp_path / "input.yaml")
