import codecs

import pytest
import yaml

from synth import SynthError
from synth.scene.editor import apply_material_edits

RED = {"hsv": [1, 0.8, 0.7], "jitter": [2, 0.03, 0.04]}
FLOW = "hsv: [1, 0.8, 0.7], jitter: [2, 0.03, 0.04]"
FIRST = ("objects", 0, "material")


def apply_edits(tmp_path, text, materials=None, encoding="utf-8"):
    (tmp_path / "s.yaml").write_bytes(text.encode(encoding))
    return apply_material_edits(tmp_path / "s.yaml", tmp_path / "s.yaml", materials or {FIRST: RED})


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "- class: 010 # ü\n  model: a.stl  # mm\n\n  # end\n",
            f"- class: 010 # ü\n  model: a.stl  # mm\n  material: {{{FLOW}}}\n\n  # end\n",
        ),
        ("- {model: a.stl}", f"- {{model: a.stl, material: {{{FLOW}}}}}"),
        (
            "- model: a.stl\n  material:\n    hsv:  [9,1,1]  # guess\n    metal: 1.0",
            "- model: a.stl\n  material:\n    hsv:  [1, 0.8, 0.7]  # guess\n    metal: 1.0\n"
            "    jitter: [2, 0.03, 0.04]",
        ),
        ("- model: a.stl\n  material: {}", f"- model: a.stl\n  material: {{{FLOW}}}"),
    ],
)
def test_material_edit_changes_only_the_colour(tmp_path, before, after):
    assert apply_edits(tmp_path, "objects:\n" + before).decode() == "objects:\n" + after


def test_material_edit_of_multiline_colour_keeps_comments(tmp_path):
    text = "objects:\n- model: a\n  material:\n    hsv:\n"
    text += "    - 9 # hue\n    - 1\n    - 1\n  # n\n  count: 2"
    new = apply_edits(tmp_path, text).decode()
    assert "# hue" in new and "# n" in new
    assert yaml.safe_load(new) == {"objects": [{"model": "a", "material": RED, "count": 2}]}


def test_material_edit_of_windows_file_keeps_bom_and_crlf(tmp_path):
    new = apply_edits(tmp_path, "objects:\r\n- model: a.stl\r\n", encoding="utf-8-sig")
    assert new.startswith(codecs.BOM_UTF8) and new.count(b"\r\n") == new.count(b"\n") == 3


@pytest.mark.parametrize(
    "entries",
    [
        "- {model: a, material: &m {hsv: [9, 1, 1], metal: 1}}\n- {model: b, material: *m}",
        "- {model: a, material: {hsv: &c [9, 1, 1]}}\n- {model: b, material: {hsv: *c}}",
        "- &e\n  model: a\n  material: {hsv: [9, 1, 1]}\n- <<: *e\n  class: b",
        "- &e {model: a}\n- <<: [*e]\n  class: b",
        "- {model: a, material: &m {metal: 1}}\n- {model: b, material: {<<: *m, opacity: 0.5}}",
    ],
)
@pytest.mark.parametrize("index", [0, 1])
def test_material_edit_of_shared_material_changes_one_entry(tmp_path, entries, index):
    text = "objects:\n" + entries
    expected = [entry.get("material", {}) for entry in yaml.safe_load(text)["objects"]]
    expected[index] = expected[index] | RED
    new = yaml.safe_load(apply_edits(tmp_path, text, {("objects", index, "material"): RED}))
    assert [entry.get("material", {}) for entry in new["objects"]] == expected


def test_material_edit_of_aliased_entry_is_refused(tmp_path):
    with pytest.raises(SynthError, match="alias"):
        apply_edits(tmp_path, "objects:\n- &e {model: a}\n- *e")


def test_material_edit_of_unlisted_parts_adds_them(tmp_path):
    parts = {("objects", 0, "parts", name, "material"): RED for name in ("Knob:1", "lid *")}
    new = yaml.safe_load(apply_edits(tmp_path, "objects:\n- model: a\n", parts))
    assert new["objects"][0]["parts"] == {"Knob:1": {"material": RED}, "lid *": {"material": RED}}
