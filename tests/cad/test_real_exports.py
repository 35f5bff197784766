"""Third-party exports, against sizes and colours from reference readers."""

import json

import numpy as np
import pytest

from synth.core.colour import linear_to_srgb
from synth.utils.asset_paths import get_reference_name

pytestmark = pytest.mark.slow


def parse_expected_materials(fields):
    """Return the sRGB colours and the texture names in an entry of expected.json."""
    materials = [item for item in fields.values() if isinstance(item, dict)]
    textures = [get_reference_name(item["map_Kd"]) for item in materials if "map_Kd" in item]
    fractions = [item["Kd"] for item in materials if "map_Kd" not in item]
    fractions += fields.get("diffuse_rgba", []) + fields.get("rgba", [])
    fractions += [colour for _, colour in fields.get("diffuse", [])]
    fractions += [linear_to_srgb(np.array(item)) for item in fields.get("base_colour_linear", [])]
    colours = [np.array(colour[:3]) * 255 for colour in fractions]
    colours += fields.get("colour_rgb_srgb", [])[-1:]  # any before it is for edges
    colours += [item[:3] for item in fields.get("vertex_rgba", [])]
    colours += [list(bytes.fromhex(item[1:7])) for item in fields.get("used_srgb", [])]
    colours += [fields["header_rgba"][:3]] if "header_rgba" in fields else []
    return colours, textures + fields.get("images", [])


@pytest.mark.parametrize("index", range(25))
def test_import_of_third_party_export_matches_reference_values(shared, load, index):
    expected = json.loads((shared / "cad/expected.json").read_bytes())["models"][index]
    model = load(shared / "cad" / expected["main"])
    extents = model.extents_m[[0, 2, 1] if expected.get("declared_up_axis") == "Y" else [0, 1, 2]]
    assert extents == pytest.approx(expected["extents"], rel=5e-3, abs=1e-6)
    if "surface_area" in expected:
        assert model.area_m2 == pytest.approx(expected["surface_area"], rel=1e-4)
    colours, textures = parse_expected_materials(expected.get("colours_textures", {}))
    assert (model.textures, model.missing_textures) == (sorted(textures), [])
    actual = np.array([list(bytes.fromhex(item[1:])) for item in model.colours])
    for colour in colours:
        assert abs(actual - colour).max(axis=1).min() <= 1
    assert all(
        item.opacity > 0.1 for component in model.components for item in component.mesh.materials
    )
