"""Factors and maps in glTF, OBJ, COLLADA and USD files, rendered under even white light."""

from zipfile import ZipFile

import numpy as np
import pytest
import trimesh

import synth
from synth.utils.progress import Progress
from tests.blender import tiles
from tests.blender.tiles import BLACK, GREEN, RED, WALL, WHITE, encode_png, load_mesh, write_gltf
from tests.support import render_scene, write_scene

CLAMP, MIRROR = 33071, 33648
YELLOW = (255, 255, 0)
COLOURS = encode_png([[RED, GREEN], [YELLOW, WHITE]])
CUTOUT = encode_png([[(*RED, 255), (*BLACK, 0)], [(*BLACK, 0), (*GREEN, 255)]])
UNSET_ALPHA = encode_png([[(*RED, 0)]])
MASK = encode_png([[255, 0], [0, 255]])
# The left half is tilted by 45 degrees towards +U, and the top right towards +V.
NORMALS = encode_png([[(218, 128, 218), (128, 218, 218)], [(218, 128, 218), (128, 128, 255)]])
TEXTURE = {"index": 0}
MATTE = {"metallicFactor": 0, "roughnessFactor": 0.9}


def make_material(colour=(1, 1, 1, 1), texture=None, pbr=MATTE, **fields):
    base = {"baseColorFactor": colour} | ({"baseColorTexture": texture} if texture else {})
    return {"pbrMetallicRoughness": base | pbr} | fields


def make_transformed(**transform):
    return make_material(texture=TEXTURE | {"extensions": {"KHR_texture_transform": transform}})


def make_extension(name, **fields):
    return {"extensions": {f"KHR_materials_{name}": fields}}


MASKED = make_material(texture=TEXTURE, alphaMode="MASK")
MIRROR_PBR = {"metallicFactor": 1, "roughnessFactor": 0}
EMISSIVE = make_material((0, 0, 0, 1), emissiveFactor=[0, 1, 0])
CLEAR = make_extension("transmission", transmissionFactor=1)
VERTEX_ALPHA = {"COLOR_0": [(1, 0, 0, 0), (1, 0, 0, 1), (1, 0, 0, 1), (1, 0, 0, 0)]}
# The arguments of `write_gltf`, and the expected colours of the quadrants.
GLTF_CASES = {
    "mask": ((MASKED, [CUTOUT]), [RED, WALL, WALL, GREEN]),
    "blend": ((MASKED | {"alphaMode": "BLEND"}, [CUTOUT]), [RED, WALL, WALL, GREEN]),
    "opaque": ((MASKED | {"alphaMode": "OPAQUE"}, [CUTOUT]), [RED, BLACK, BLACK, GREEN]),
    "mask_factor": ((make_material((1, 0, 0, 0.4), alphaMode="MASK"),), [WALL] * 4),
    "zero_alpha": ((make_material((1, 0, 0, 0), alphaMode="BLEND"),), [WALL] * 4),
    "vertex_alpha": ((make_material(alphaMode="MASK"), [], None, VERTEX_ALPHA), [WALL, RED] * 2),
    "emission": ((EMISSIVE,), [GREEN] * 4),
    "emission_map": (
        (EMISSIVE | {"emissiveFactor": [1, 1, 0], "emissiveTexture": TEXTURE}, [COLOURS]),
        [RED, GREEN, YELLOW, YELLOW],
    ),
    "emissive_strength": (
        (EMISSIVE | make_extension("emissive_strength", emissiveStrength=0.216),),
        [(0, 128, 0)] * 4,
    ),
    "offset": ((make_transformed(offset=[0.5, 0]), [COLOURS]), [GREEN, RED, WHITE, YELLOW]),
    "rotation": ((make_transformed(rotation=np.pi / 2), [COLOURS]), [YELLOW, RED, WHITE, GREEN]),
    "clamp_u": (
        (make_transformed(offset=[0.5, 0.5]), [COLOURS], {"wrapS": CLAMP}),
        [WHITE, WHITE, GREEN, GREEN],
    ),
    "mirror": (
        (make_transformed(offset=[1, 0]), [COLOURS], {"wrapS": MIRROR, "wrapT": MIRROR}),
        [GREEN, RED, WHITE, YELLOW],
    ),
    "second_uv_set": (
        (
            make_material(texture=TEXTURE | {"texCoord": 1}),
            [COLOURS],
            None,
            {"TEXCOORD_1": tiles.CORNER_UVS},
        ),
        [YELLOW, WHITE, RED, GREEN],
    ),
}

OBJ = "mtllib {}.mtl\n" + "".join(f"v {x} {y} {z}\n" for x, y, z in tiles.CORNERS)
OBJ += "vt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl paint\nf 1/1 2/2 3/3 4/4\n"
MTL_CASES = {
    "obj_alpha_image": ("map_Kd cutout.png\nmap_d cutout.png", [RED, WALL, WALL, GREEN]),
    "obj_implicit_cutout": ("map_Kd cutout.png", [RED, WALL, WALL, GREEN]),
    "obj_unset_alpha": ("map_Kd unset_alpha.png", [RED] * 4),
    "obj_grey_mask": ("Kd 1 0 0\nmap_d mask.png", [RED, WALL, WALL, RED]),
    "obj_emission": ("Kd 0 0 0\nKe 0 1 0", [GREEN] * 4),
    "obj_emission_map": ("Kd 0 0 0\nmap_Ke colours.png", [RED, GREEN, YELLOW, WHITE]),
    "obj_missing_bump": ("Kd 1 0 0\nmap_Bump absent.png", [RED] * 4),
}

DAE = """<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><up_axis>Z_UP</up_axis></asset>
<library_images><image id="image"><init_from>cutout.png</init_from></image></library_images>
<library_effects><effect id="effect"><profile_COMMON>
<newparam sid="surface"><surface type="2D"><init_from>image</init_from></surface></newparam>
<newparam sid="sampler"><sampler2D><source>surface</source></sampler2D></newparam>
<technique sid="common"><lambert>{}</lambert></technique></profile_COMMON>
</effect></library_effects>
<library_materials><material id="paint"><instance_effect url="#effect"/></material>
</library_materials><library_geometries><geometry id="tile"><mesh>
<source id="points"><float_array id="xyz" count="12">{}</float_array><technique_common>
<accessor source="#xyz" count="4" stride="3"><param name="X"/><param name="Y"/><param name="Z"/>
</accessor></technique_common></source>
<source id="uvs"><float_array id="st" count="8">0 0 1 0 1 1 0 1</float_array><technique_common>
<accessor source="#st" count="4" stride="2"><param name="S"/><param name="T"/></accessor>
</technique_common></source>
<vertices id="vertices"><input semantic="POSITION" source="#points"/></vertices>
<triangles count="2" material="slot"><input semantic="VERTEX" source="#vertices" offset="0"/>
<input semantic="TEXCOORD" source="#uvs" offset="0" set="0"/><p>0 1 2 0 2 3</p></triangles>
</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="scene"><node id="node"><instance_geometry url="#tile">
<bind_material><technique_common><instance_material symbol="slot" target="#paint"/>
</technique_common></bind_material></instance_geometry></node></visual_scene>
</library_visual_scenes></COLLADA>"""
_DAE_MAP = '<texture texture="sampler" texcoord="uv"/>'
DAE_CASES = {
    "dae_cutout": (
        f"<diffuse>{_DAE_MAP}</diffuse><transparent>{_DAE_MAP}</transparent>",
        [RED, WALL, WALL, GREEN],
    ),
    "dae_implicit_cutout": (f"<diffuse>{_DAE_MAP}</diffuse>", [RED, WALL, WALL, GREEN]),
    "dae_emission": (
        "<emission><color>0 1 0 1</color></emission><diffuse><color>1 0 0 1</color></diffuse>",
        [YELLOW] * 4,
    ),
}

USD = """#usda 1.0
(metersPerUnit = 1; upAxis = "Z")
class Xform "Part" {{
  def Mesh "tile" (prepend apiSchemas = ["MaterialBindingAPI"]) {{
    int[] faceVertexCounts = [4]
    int[] faceVertexIndices = [0, 1, 2, 3]
    point3f[] points = {points}
    texCoord2f[] primvars:st = [(0, 0), (1, 0), (1, 1), (0, 1)] (interpolation = "vertex")
    rel material:binding = </Part/Paint>
  }}
  def Material "Paint" {{
    color3f inputs:shared = (0, 1, 0)
    token outputs:{context}surface.connect = </Part/Paint/Shader.outputs:surface>
    def Shader "Shader" {{
      token outputs:surface
      {shader}
    }}
    def Shader "Image" {{
      uniform token info:id = "UsdUVTexture"
      asset inputs:file = @cutout.png@
      float3 outputs:rgb
      float outputs:a
    }}
  }}
}}
def Xform "Copy" (instanceable = {is_instanced}; references = </Part>) {{}}
"""


def make_usd(name, *inputs, is_instanced=False):
    header = [f'uniform token info:id = "{name}"']
    if is_mdl := name != "UsdPreviewSurface":
        header = [
            'uniform token info:implementationSource = "sourceAsset"',
            f"uniform asset info:mdl:sourceAsset = @{name}.mdl@",
        ]
    return USD.format(
        points=[*map(tuple, tiles.CORNERS.tolist())],
        context="mdl:" if is_mdl else "",
        shader="\n".join([*header, *inputs]),
        is_instanced=str(is_instanced).lower(),
    )


_OMNI_RED = "color3f inputs:diffuse_color_constant = (0.8, 0.02, 0.02)"
USD_CASES = {
    "usd_cutout": (
        make_usd(
            "UsdPreviewSurface",
            "color3f inputs:diffuseColor.connect = </Part/Paint/Image.outputs:rgb>",
            "float inputs:opacity.connect = </Part/Paint/Image.outputs:a>",
            "float inputs:opacityThreshold = 0.5",
        ),
        [RED, WALL, WALL, GREEN],
    ),
    "usd_emission": (
        make_usd(
            "UsdPreviewSurface",
            "color3f inputs:diffuseColor = (0, 0, 0)",
            "color3f inputs:emissiveColor = (0, 1, 0)",
        ),
        [GREEN] * 4,
    ),
    "omnipbr": (make_usd("OmniPBR", _OMNI_RED), [(231, 39, 39)] * 4),
    "omnipbr_instance": (make_usd("OmniPBR", _OMNI_RED, is_instanced=True), [(231, 39, 39)] * 4),
    "omnipbr_interface": (
        make_usd(
            "OmniPBR", "color3f inputs:diffuse_color_constant.connect = </Part/Paint.inputs:shared>"
        ),
        [GREEN] * 4,
    ),
    "omnipbr_textures": (
        make_usd(
            "OmniPBR",
            "asset inputs:diffuse_texture = @colours.png@",
            "asset inputs:opacity_texture = @mask.png@",
            "bool inputs:enable_opacity = 1",
            "bool inputs:enable_opacity_texture = 1",
        ),
        [RED, WALL, WALL, WHITE],
    ),
}
OVERRIDE_CASES = {
    "hsv_cutout": (
        {"model": "mask.gltf", "material": {"hsv": [60, 1, 1]}},
        [YELLOW, WALL, WALL, YELLOW],
    ),
    "roughness_emission": ({"model": "emission.gltf", "material": {"roughness": 1}}, [GREEN] * 4),
    "opacity_cutout": (
        {"model": "mask.gltf", "material": {"opacity": 1}},
        [RED, WALL, WALL, GREEN],
    ),
    "opacity_transmission": ({"model": "clear.gltf", "material": {"opacity": 1}}, [WHITE] * 4),
}
CASES = GLTF_CASES | MTL_CASES | DAE_CASES | USD_CASES | OVERRIDE_CASES


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Return the directory, and each case's scene entry."""
    directory = tmp_path_factory.mktemp("maps")
    textures = {"colours": COLOURS, "cutout": CUTOUT, "mask": MASK, "unset_alpha": UNSET_ALPHA}
    for name, content in textures.items():
        (directory / f"{name}.png").write_bytes(content)
    files = {
        name: write_gltf(directory / f"{name}.gltf", *case[0]) for name, case in GLTF_CASES.items()
    }
    files["clear"] = write_gltf(directory / "clear.gltf", make_material(pbr={}, **CLEAR))
    points = " ".join(map(str, tiles.CORNERS.ravel()))
    texts = {f"{name}.obj": OBJ.format(name) for name in MTL_CASES}
    texts |= {f"{name}.dae": DAE.format(case[0], points) for name, case in DAE_CASES.items()}
    texts |= {f"{name}.usda": case[0] for name, case in USD_CASES.items()}
    for name, text in texts.items():
        (directory / name).write_text(text)
        files[name.partition(".")[0]] = name
    for name, (statements, _) in MTL_CASES.items():
        (directory / f"{name}.mtl").write_text(f"newmtl paint\n{statements}\n")
    entries = {name: {"model": file} for name, file in files.items()}
    return directory, entries | {name: case[0] for name, case in OVERRIDE_CASES.items()}


@pytest.fixture(scope="module")
def rendered(models):
    return tiles.render_tiles(*models)


@pytest.mark.parametrize("name", CASES)
def test_render_of_file_material_shows_expected_colours(name, rendered):
    expected = np.array(CASES[name][1])
    assert tiles.measure_quadrants(rendered[name]) == pytest.approx(expected, abs=20)


def test_render_of_thin_transmissive_wall_shows_what_is_behind(rendered, models):
    red, green, blue = tiles.measure_quadrants(rendered["clear"]).mean(axis=0)
    assert blue > 240 and 20 < red < 90 and 20 < green < 90  # 4% of white light is reflected
    [imported_material] = load_mesh(models[0] / "clear.gltf").materials
    assert (
        imported_material.transmission,
        imported_material.opacity,
        imported_material.colourless,
    ) == (1, 1, False)


@pytest.mark.parametrize("name", [name for name in CASES if name not in OVERRIDE_CASES])
def test_sample_opacity_of_file_material_matches_render(name, models, rendered):
    directory, entries = models
    mesh = load_mesh(directory / entries[name]["model"])
    uvs = np.array([[0.2, 0.7], [0.8, 0.7], [0.2, 0.3], [0.8, 0.3]])
    opacities = np.full(4, np.nan)
    for index, corners in enumerate(mesh.vertices[mesh.triangles][..., [0, 2]]):
        offsets = (uvs - 0.5) * tiles.SIDE_M - corners[0]
        weights = offsets @ np.linalg.inv(corners[1:] - corners[0])
        is_hit = (weights >= 0).all(axis=1) & (weights.sum(axis=1) <= 1)
        opacities[is_hit] = mesh.sample_opacity(np.full(is_hit.sum(), index), weights[is_hit])
    assert opacities == pytest.approx([float(colour != WALL) for colour in CASES[name][1]])


@pytest.fixture(scope="module")
def reflections(tmp_path_factory):
    """Render tiles among distant emitters, which only a mirror reflects."""
    directory = tmp_path_factory.mktemp("reflections")
    packed = encode_png([[(0, 0, 255), (0, 255, 0)]])  # a mirror, and a matte dielectric
    mapped = make_material(pbr={"metallicRoughnessTexture": TEXTURE})
    materials = {
        "factors": (make_material(pbr=MIRROR_PBR),),
        "matte": (make_material(pbr={"metallicFactor": 0}),),
        "mapped": (mapped, [packed]),
        "normals": (make_material(pbr=MIRROR_PBR, normalTexture=TEXTURE), [NORMALS]),
    }
    entries = {
        name: {"model": write_gltf(directory / f"{name}.gltf", *arguments)}
        for name, arguments in materials.items()
    }
    entries["hsv"] = entries["mapped"] | {"material": {"hsv": [0, 0, 1]}}
    entries["metal_0"] = entries["mapped"] | {"material": {"metal": 0, "roughness": 1}}
    placed_entries = [
        entry | {"position": tiles.get_tile_position(index)}
        for index, entry in enumerate(entries.values())
    ]
    # Distant emitters, which give a mirror their colour but a matte tile little light.
    for name, colour, position, rotation in (
        ("behind_camera", [0, 1, 0], [-1.4, -11, 1], [0, 0, 0]),
        ("towards_u", [1, 0, 0], [12, 0, 0.5], [0, 0, 90]),
        ("towards_v", [1, 1, 0], [0, 0, 12], [90, 0, 0]),
    ):
        model = write_gltf(
            directory / f"{name}.gltf", EMISSIVE | {"emissiveFactor": colour}, scale=20
        )
        placed_entries.append({"model": model, "position": position, "rotation": rotation})
    image = tiles.render_models(directory, placed_entries)
    crops = {name: tiles.crop_tile(image, index) for index, name in enumerate(entries)}
    return {name: tiles.measure_quadrants(crop) for name, crop in crops.items()}


@pytest.mark.parametrize("name", ["mapped", "hsv"])
def test_render_of_metal_roughness_map_matches_factors(name, reflections):
    assert reflections["factors"][0] == pytest.approx(GREEN, abs=20)
    assert reflections["matte"][0] == pytest.approx(WHITE, abs=20)
    assert reflections[name][::2] == pytest.approx(reflections["factors"][::2], abs=20)
    assert reflections[name][1::2] == pytest.approx(reflections["matte"][1::2], abs=20)


def test_render_with_scene_metal_and_roughness_ignores_the_map(reflections):
    assert reflections["metal_0"] == pytest.approx(reflections["matte"], abs=20)


def test_render_of_normal_map_tilts_reflections_along_u_and_v(reflections):
    assert reflections["normals"] == pytest.approx(np.array([RED, YELLOW, RED, GREEN]), abs=30)


def test_import_of_obj_maps_tells_height_from_normal_and_inverts_glossiness(tmp_path):
    (tmp_path / "mask.png").write_bytes(MASK)
    (tmp_path / "normals.png").write_bytes(NORMALS)
    (tmp_path / "glossiness.png").write_bytes(encode_png([[204]]))
    for bump, channel in (("mask.png", "height"), ("normals.png", "normal")):
        statements = f"newmtl paint\nKd 1 0 0\nmap_Ns glossiness.png\nbump {bump}\n"
        (tmp_path / "a.mtl").write_text(statements)
        (tmp_path / "a.obj").write_text(OBJ.format("a"))
        [imported_material] = load_mesh(tmp_path / "a.obj").materials
        assert (
            [entry.channel for entry in imported_material.maps],
            imported_material.roughness,
        ) == ([channel], 0.2)


def test_import_of_urdf_texture_with_transparent_texels_gives_a_cutout(tmp_path):
    (tmp_path / "cutout.png").write_bytes(CUTOUT)
    (tmp_path / "a.urdf").write_text(
        '<robot name="a"><link name="a"><visual><geometry><box size="1 1 1"/></geometry>'
        '<material name="a"><texture filename="cutout.png"/></material></visual></link></robot>'
    )
    [material] = load_mesh(tmp_path / "a.urdf").materials
    assert (material.has_alpha_map, material.alpha_cutoff) == (True, 0.5)


def test_import_of_omnipbr_in_usdz_reads_its_textures(tmp_path):
    with ZipFile(tmp_path / "a.usdz", "w") as package:
        package.writestr("a.usda", USD_CASES["omnipbr_textures"][0])
        package.writestr("colours.png", COLOURS)
        package.writestr("mask.png", MASK)
    inspection = synth.inspect(tmp_path / "a.usdz")
    assert (inspection.textures, inspection.missing_textures) == (["colours.png", "mask.png"], [])


def test_bop_export_of_maps_gives_vertex_colours(tmp_path):
    material = make_material(texture=TEXTURE | {"texCoord": 1}, emissiveFactor=[0, 0, 1])
    attributes = {"TEXCOORD_1": tiles.CORNER_UVS}
    model = write_gltf(tmp_path / "a.gltf", material, [COLOURS], attributes=attributes)
    dataset = render_scene(tmp_path, [{"class": "tile", "model": model, "position": [0, 1, 0]}])
    synth.export(dataset, format="bop", out=tmp_path / "bop")
    exported = trimesh.load(tmp_path / "bop/models/obj_000001.ply")
    colours = {*map(tuple, exported.visual.vertex_colors[:, :3].tolist())}
    assert colours == {(255, 0, 255), (0, 255, 255), WHITE}


def test_inspect_of_omnipbr_reports_its_colour(models):
    inspection = synth.inspect(models[0] / "omnipbr.usda")
    assert (inspection.colours, inspection.colourless) == (["#e72727"], False)


def test_inspect_of_unknown_mdl_shader_names_it(tmp_path):
    (tmp_path / "a.usda").write_text(make_usd("Aluminum_Cast"))
    problems = synth.inspect(tmp_path / "a.usda").problems
    assert "Its materials render without the shader Aluminum_Cast." in problems


def test_render_with_dropped_features_names_them(tmp_path):
    messages = []

    class RecordingProgress(Progress):
        def log_message(self, message):
            messages.append(message)

    material = make_material(normalTexture=TEXTURE, **make_extension("iridescence"))
    entry = {"class": "tile", "model": write_gltf(tmp_path / "a.gltf", material, ["absent.png"])}
    scene = write_scene(tmp_path, [entry], camera={"resolution": [32, 32]})
    synth.render(scene, tmp_path / "out", progress=RecordingProgress())
    expected = (
        "Its materials render without the extension KHR_materials_iridescence; "
        "the normal map absent.png (missing or corrupt)."
    )
    assert any(f"a.gltf: {expected}" in message for message in messages)
    assert expected in synth.inspect(tmp_path / "a.gltf").problems
