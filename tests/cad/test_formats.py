"""Imports of small generated files, in each format and with common exporter defects."""

import base64
import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image

from synth.annotation.annotator import annotate_frame
from tests.cad import samples
from tests.cad.samples import SQUARE, U_POINTS, build_dae, build_ply, build_polylist, png
from tests.support import FRONT_CAMERA, create_converted_job, read_images, render_scene, write_scene

TEXTURED = f"mtllib a.mtl\n{SQUARE}usemtl t\nf 1/1 2/2 3/3 4/4\n"
RED_GREEN_BLUE = "red,green,blue"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("u.obj", "".join(f"v {p}\n" for p in U_POINTS.splitlines()) + "f 1 2 3 4 \\\n5 6 7 -1\n"),
        ("u.ply", build_ply(U_POINTS, "8 0 1 2 3 4 5 6 7\n")),
        ("u.off", f"OFF8 1 0\n# as ModelNet writes it\n{U_POINTS}8 0 1 2 3 4 5 6 7\n"),
        ("u.dae", build_dae(U_POINTS, build_polylist(range(8)))),
    ],
    ids=["obj", "ply", "off", "dae"],
)
def test_import_of_concave_face_in_any_text_encoding_keeps_its_area(load, name, content):
    assert load(name, content).area_m2 == pytest.approx(7)
    resaved = "\ufeff" + content.replace("\n", "\r\n")
    assert load(f"é {name.upper()}", resaved).digest == load(name).digest
    assert load(f"b{name}", resaved + "\r\n").area_m2 == pytest.approx(7)


def test_collada_import_of_polygon_with_hole_keeps_the_hole(load):
    points = "0 0 0 3 0 0 3 3 0 0 3 0 1 1 0 2 1 0 2 2 0 1 2 0"
    faces = (
        '<polygons count="1" material="m0">INPUT<ph><p>0 1 2 3</p><h>4 5 6 7</h></ph></polygons>'
    )
    assert load("a.dae", build_dae(points, faces)).area_m2 == pytest.approx(8)


def test_obj_import_of_points_and_lines_drops_them(load):
    model = load("a.obj", SQUARE + "v 9 9 9\nv 8 8 8\nl 5 6\nf 1 2 3 4\n")
    assert model.extents_m == pytest.approx([0.2, 0, 0.2])


def test_import_with_declared_units_and_up_axis_applies_them(load):
    asset = '<unit meter="0.0254" name="inch"/><up_axis>Y_UP</up_axis>'
    model = load("a.dae", build_dae(U_POINTS, build_polylist(range(8)), asset))
    assert (model.units, model.up) == ("in", "y")
    assert model.extents_m == pytest.approx([0.0762, 0, 0.0762])
    model = load("a.obj", f"# File units = centimeters\n{SQUARE}f 1 2 3 4\n")
    assert model.extents_m == pytest.approx([0.002, 0, 0.002])
    box = trimesh.creation.box([1, 3, 2]).export(file_type="glb")
    assert load("a.glb", box).extents_m == pytest.approx([1, 2, 3])
    assert load("a.glb", units="mm").extents_m == pytest.approx([0.001, 0.002, 0.003])


def test_step_import_of_assembly_keeps_units_names_and_colour(load):
    content = samples.build_step([1, 2, 3], [(0, 0, 0), (4, 0, 0)], (200, 90, 30), inches=True)
    model = load("a.STP", content)
    assert model.extents_m == pytest.approx(np.array([5, 2, 3]) * 0.0254)
    assert (model.units, model.colours, model.colourless) == ("in", ["#c85a1e"], False)
    assert [(part.name, part.copies) for part in model.parts] == [("rack", 1), ("block", 2)]
    assert model.mesh.materials[0].metal == 0


def test_iges_import_in_inches_keeps_the_unit(load):
    model = load("a.igs", samples.build_iges_rectangle(2.0, 3.0))
    assert (model.units, *model.extents_m) == pytest.approx(("in", 0.0508, 0.0762, 0))


@pytest.mark.parametrize(
    "suffix",
    [
        "fbx",
        "glb",
        "gltf",
        "obj",
        pytest.param("usdz", marks=pytest.mark.slow),
        "blend",
    ],
)
def test_import_of_blender_exports_gives_the_same_model(load, exported, suffix):
    model = load(exported / f"a.{suffix}")
    assert model.extents_m == pytest.approx([0.4, 0.2, 0.3], abs=1e-5)
    assert model.area_m2 == pytest.approx(0.28 + 2 * 0.0168, rel=1e-4)
    assert (model.colours, len(model.textures), model.part_count) == (["#c82828"], 1, 3)
    assert "base" in model.names
    assert not (exported / "ran").exists(), "the .blend file's script or driver ran"


def test_import_of_glb_and_blend_gives_the_same_uvs(load, exported):
    def load_corners(name):
        mesh = load(exported / name).mesh
        textured = np.array([bool(item.texture) for item in mesh.materials])
        is_textured = textured[mesh.read_array("surface_of_triangle")]
        rows = np.dstack([mesh.vertices[mesh.triangles], mesh.read_array("uvs")])[
            is_textured
        ].reshape(-1, 5)
        return np.unique(rows.round(3), axis=0)

    assert np.allclose(load_corners("a.glb"), load_corners("a.blend"), atol=2e-3)


@pytest.mark.parametrize("suffix", ["fbx", "blend"])
def test_digest_with_changed_texture_changes(load, exported, tmp_path, suffix):
    shutil.copy(exported / f"a.{suffix}", tmp_path)
    (tmp_path / "textures").mkdir()
    (tmp_path / "textures/green.png").write_bytes(png((0, 0, 200)))
    moved = load(f"a.{suffix}")
    assert moved.digest != load(exported / f"a.{suffix}").digest
    [texture] = [material.texture for material in moved.mesh.materials if material.texture]
    assert moved.mesh.read_array(texture).tobytes() == png((0, 0, 200))


@pytest.mark.parametrize("suffix", ["fbx", "gltf", "blend", "usda"])
def test_import_with_missing_texture_finds_it_once_added(load, exported, tmp_path, suffix):
    (tmp_path / "meshes").mkdir()
    shutil.copy(exported / "a.bin", tmp_path / "meshes")
    # FBX also holds the absolute path, which another machine lacks.
    content = (exported / f"a.{suffix}").read_bytes().replace(b"exported", b"departed")
    (tmp_path / f"meshes/a.{suffix}").write_bytes(content)
    assert load(f"meshes/a.{suffix}").missing_textures == ["green.png"]
    (tmp_path / "Textures").mkdir()
    (tmp_path / "Textures/Green.PNG").write_bytes(png())
    # The same content may be cached already, under the name that it had then.
    assert [name.lower() for name in load(f"meshes/a.{suffix}").textures] == ["green.png"]


def test_obj_import_with_vertex_colours_keeps_them(load):
    points = "v 0 0 0 1 0 0\nv 1 0 0 0 .4 0\nv 0 1 0 1 0 0\nv 1 1 0 0 .4 0\n"
    assert set(load("a.obj", f"{points}f 1 2 3\nf 2 4 3\n").colours) == {"#ff0000", "#006600"}


def test_usd_import_with_layers_keeps_instances_and_colours(load, tmp_path):
    (tmp_path / "part.usda").write_text(
        '#usda 1.0\n(defaultPrim = "p")\ndef Xform "p" {\ndef Mesh "m" {\n'
        f"point3f[] points = {[(x, y, 0) for x, y in samples.U_SHAPE]}\n"
        f"int[] faceVertexCounts = [8]\nint[] faceVertexIndices = {list(range(8))}\n"
        "color3f[] primvars:displayColor = [(1, 0, 0)]\n}\n}\n"
    )
    copies = "".join(
        f'def Xform "u{x}" (instanceable = true\nreferences = @part.usda@) {{\n'
        f"double3 xformOp:translate = ({x}, 0, 0)\nuniform token[] xformOpOrder = "
        '["xformOp:translate"]\n}\n'
        for x in (0, 7)
    )
    model = load("a.usda", f'#usda 1.0\n(metersPerUnit = 0.01\nupAxis = "Y")\n{copies}')
    assert model.extents_m == pytest.approx([0.1, 0, 0.03], abs=1e-6)
    assert (model.area_m2, model.colours) == (pytest.approx(14e-4), ["#ff0000"])
    assert {"u0", "u7"} <= set(model.names)


@pytest.mark.parametrize(
    ("resources", "properties", "colours"),
    [
        (
            '<basematerials id="1"><base name="a" displaycolor="#10305000"/></basematerials>',
            [""],
            {"#103050"},
        ),
        (
            '<m:colorgroup id="1"><m:color color="#FF8000"/><m:color color="#0040FF"/>'
            "</m:colorgroup>",
            ['pid="1" p1="0"', 'pid="1" p1="1"'],
            {"#ff8000", "#0040ff"},
        ),
        (
            '<m:texture2d id="9" path="/3D/Textures/t.png" contenttype="image/png"/>'
            '<m:texture2dgroup id="1" texid="9"><m:tex2coord u="0" v="1"/></m:texture2dgroup>',
            [""],
            set(),
        ),
    ],
    ids=["base material of alpha 0", "colour group", "texture"],
)
def test_3mf_import_keeps_components_and_colours(load, resources, properties, colours):
    model = load("a.3mf", samples.build_3mf(resources, properties))
    assert model.extents_m == pytest.approx(np.array([3, 1, 1]) * 0.0254)
    assert (set(model.colours), model.names) == (colours, ["pair", "cube"])
    assert model.textures == ([] if colours else ["t.png"])
    assert model.mesh.materials[0].opacity == 1


def test_gltf_import_with_gpu_instancing_keeps_all_instances(load):
    numbers = np.array([0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 5], "<f4")
    points = {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"}
    instancing = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": 1}}}
    uri = "data:application/octet-stream;base64," + base64.b64encode(numbers).decode()
    gltf = {
        "asset": {"version": "2.0"},
        "extensionsUsed": list(instancing),
        "buffers": [{"uri": uri, "byteLength": 72}],
        "bufferViews": [{"buffer": 0, "byteLength": 72}],
        "accessors": [points, points | {"byteOffset": 36}],
        "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
        "nodes": [{"mesh": 0, "extensions": instancing}],
        "scenes": [{"nodes": [0]}],
    }
    model = load("a.gltf", json.dumps(gltf))
    assert (model.part_count, model.area_m2, *model.extents_m) == pytest.approx((3, 1.5, 3, 5, 1))


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (".\\two words.png", "two words.png"),
        ("-s 1 1 1 C:\\Users\\Zoë\\maps\\WOOD.PNG", "maps/wood.png"),
        ("wood.png", "../materials/textures/wood.png"),
        ("Träd.png", "Träd.png"),
    ],
)
def test_obj_import_with_foreign_texture_path_resolves_it(load, tmp_path, written, stored):
    (tmp_path / "meshes").mkdir()
    (tmp_path / "meshes" / stored).resolve().parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / "meshes" / stored).write_bytes(png())
    library = f"newmtl t\nmap_Kd {written}\nnewmtl unused\nmap_Kd gone.png\n"
    (tmp_path / "meshes/A.MTL").write_bytes(library.encode("cp1252"))
    model = load("meshes/a.obj", TEXTURED)
    assert (model.textures, model.missing_textures) == ([stored.rpartition("/")[2]], [])


def test_import_with_texture_in_sibling_directory_ignores_it(load, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/wood.png").write_bytes(png())
    content = build_dae(
        U_POINTS, build_polylist(range(8)), diffuses=['<texture texture="s" texcoord="t"/>']
    )
    assert load("ours/a.dae", content).missing_textures == ["wood.png"]
    (tmp_path / "ours/wood.png").write_bytes(png())
    assert load("ours/a.dae").textures == ["wood.png"]


def test_ply_import_with_texture_comment_keeps_the_texture(load, tmp_path):
    (tmp_path / "skin.png").write_bytes(png())
    points = "0 0 0 0 0\n1 0 0 1 0\n0 1 0 0 .5\n"
    comment = "comment TextureFile skin.png\n"
    model = load("a.ply", build_ply(points, "3 0 1 2\n", "texture_u,texture_v", comment=comment))
    assert model.textures == ["skin.png"]
    assert model.mesh.read_array("uvs").tolist() == [[[0, 0], [1, 0], [0, 0.5]]]


def test_obj_import_with_non_utf8_names_keeps_materials(load, tmp_path):
    (tmp_path / "a.mtl").write_bytes(b"newmtl d\xe6k\nKd 0.2 0.6 0.4\nTr 1\nTf 1 1 1\nillum 4\n")
    model = load("a.obj", f"mtllib a.mtl\n{SQUARE}g Tür\nusemtl dæk\nf 1 2 3\n".encode("cp1252"))
    assert (model.names, model.colours) == (["Tür"], ["#339966"])
    assert model.mesh.materials[0].opacity == 1


def test_import_with_face_and_vertex_colours_uses_the_non_white_set(load):
    def load_colours(vertex_colours, face_colours):
        corners = ("0 0 0", "1 0 0", "0 1 0", "1 1 0")
        points = "".join(f"{p} {c}\n" for p, c in zip(corners, vertex_colours, strict=True))
        faces = "3 0 1 2 {}\n3 3 2 1 {}\n".format(*face_colours)
        as_ply = load("a.ply", build_ply(points, faces, RED_GREEN_BLUE, RED_GREEN_BLUE)).colours
        assert load("a.off", f"COFF\n4 2 0\n{points}{faces}").colours == as_ply
        return set(as_ply)

    white, red, blue = "255 255 255", "200 0 0", "0 0 100"
    assert load_colours([white] * 4, [red, blue]) == {"#c80000", "#000064"}
    assert load_colours([red, red, blue, blue], [white] * 2) == {"#c80000", "#000064"}


def test_stl_import_of_each_variant_succeeds(load):
    binary = trimesh.creation.box([1, 2, 3]).export(file_type="stl")
    assert load("a.stl", b"solid facet".ljust(80) + binary[80:] + b"\r\n").area_m2 == 22
    for count in (0, 6):
        assert load("e.stl", binary[:80] + count.to_bytes(4, "little") + binary[84:]).area_m2 == 22
    assert load("b.stl", b"COLOR=\x10\x80\xf0\xff".ljust(80) + binary[80:]).colours == ["#1080f0"]
    viscam = bytearray(binary)
    viscam[84 + 49 :: 50] = b"\xfc" * 12
    assert load("c.stl", bytes(viscam)).colours == ["#ff0000"]
    facet = "facet normal 0 0 0\nouter loop\nvertex 0 0 {0}\nvertex 1 0 {0}\nvertex 0 1 {0}\n"
    solids = (
        f"solid {n}\n{facet.format(z)}endloop\nendfacet\nendsolid\n" for z, n in enumerate("ab")
    )
    assert load("d.stl", "".join(solids).upper()).names == ["A", "B"]


@pytest.mark.parametrize("kind", ["obj", "off", "stl_ascii"])
def test_import_with_decimal_commas_keeps_the_area(load, kind):
    text = trimesh.creation.box([1, 3, 5]).export(file_type=kind)
    assert load(f"a.{kind[:3]}", text.replace(".", ",")).area_m2 == 46


def test_render_with_gif_or_zero_alpha_texture_shows_its_colour(tmp_path):
    Image.new("RGB", (4, 4), (200, 40, 40)).save(tmp_path / "a.gif")
    Image.new("RGBA", (4, 4), (200, 40, 40, 0)).save(tmp_path / "b.png")
    for name in ("a.gif", "b.png"):
        (tmp_path / f"{name}.mtl").write_text(f"newmtl t\nmap_Kd {name}\n")
        (tmp_path / f"{name}.obj").write_text(TEXTURED.replace("a.mtl", f"{name}.mtl"))
    objects = [
        {"class": "part", "model": name, "position": [x, 1, 0]}
        for name, x in (("a.gif.obj", -0.25), ("b.png.obj", 0))
    ]
    [image] = read_images(render_scene(tmp_path, objects))
    assert np.allclose(image[60, [30, 80]], [200, 40, 40], atol=7)


def test_import_with_exporter_default_colour_is_colourless(load, tmp_path):
    def is_colourless(name, colour):
        (tmp_path / "a.mtl").write_text(f"newmtl {name}\nKd {colour}\n")
        return load("a.obj", f"mtllib a.mtl\n{SQUARE}usemtl {name}\nf 1 2 3\n").colourless

    assert is_colourless("FrontColor", "1 1 1") and is_colourless("m", "0.792157 0.819608 0.933333")
    assert not is_colourless("white  paint", "1 1 1") and not is_colourless("FrontColor", "1 0 0")
    model = load("b.obj", f"mtllib gone.mtl\n{SQUARE}usemtl m\nf 1 2 3\n")
    assert model.colourless and "gone.mtl" in model.problems[0]


def test_import_with_many_colours_uses_one_material(load):
    cubes = [
        (f"c{n}", None, samples.apply_colour(trimesh.creation.box(), (n / 40, 0.5, 0.0)), np.eye(4))
        for n in range(30)
    ]
    model = load("a.glb", samples.build_assembly_glb(cubes))
    assert (len(model.mesh.materials), len(model.colours)) == (1, 30)


def test_render_with_file_colours_and_textures_shows_them(tmp_path):
    Image.fromarray(np.array([[[200, 40, 40]]] * 8 + [[[40, 40, 200]]] * 8, np.uint8)).save(
        tmp_path / "two tone.png"
    )
    (tmp_path / "a.mtl").write_text("newmtl t\nmap_Kd two tone.png\n")
    (tmp_path / "a.obj").write_text(TEXTURED)
    # Two faces back to back, as SketchUp writes them. The camera sees the second.
    square, both = (
        "-.1 0 -.1 .1 0 -.1 .1 0 .1 -.1 0 .1",
        build_polylist([0, 3, 2, 1]) + build_polylist(range(4), "m1"),
    )
    sides = ["<color>1 0 0 1</color>", "<color>.2 .6 .4 0</color>"]
    (tmp_path / "b.dae").write_text(build_dae(square, both, diffuses=sides))
    coloured_box = trimesh.creation.box([0.2, 0.001, 0.2])
    coloured_box.visual.vertex_colors = [220, 160, 30, 0]
    coloured_box.export(tmp_path / "c.ply")
    objects = [
        {"class": "part", "model": name, "position": [x, 1, 0]}
        for name, x in (("a.obj", -0.25), ("b.dae", 0), ("c.ply", 0.25))
    ]
    [image] = read_images(render_scene(tmp_path, objects))
    pixels = (50, 30), (70, 30), (60, 80), (60, 130)
    actual = [image[y - 3 : y + 4, x - 8 : x + 9].mean(axis=(0, 1)) for y, x in pixels]
    expected = [[200, 40, 40], [40, 40, 200], [51, 153, 102], [220, 160, 30]]
    assert np.allclose(actual, expected, atol=7)


def test_labels_in_any_unit_and_up_axis_are_equal(tmp_path):
    part = trimesh.creation.annulus(0.02, 0.05, 0.15)
    y_up = trimesh.transformations.rotation_matrix(-np.pi / 2, [1, 0, 0])
    part.export(tmp_path / "m.obj")
    part.copy().apply_scale(1000).export(tmp_path / "Größe mm.STL", file_type="stl")
    part.copy().apply_scale(1 / 0.0254).apply_transform(y_up).export(tmp_path / "in.ply")
    part.copy().apply_transform(y_up).export(tmp_path / "m.glb")
    exports = [
        {"model": ".\\m.obj"},
        {"model": "Größe mm.STL", "units": "Millimetres"},
        {"model": "in.ply", "units": "inch", "up": "y"},
        {"model": "m.glb", "up": "y"},
    ]
    entry = {"class": "part", "position": [0.05, 0.6, 0], "rotation": [20, 30, 40]}
    job = create_converted_job(
        write_scene(tmp_path, [entry | item for item in exports], camera=FRONT_CAMERA)
    )
    annotations = annotate_frame(job.sample_frame(0), np.zeros((120, 160), int))
    assert np.ptp([item.full_box for item in annotations], axis=0).max() < 0.01
