"""Models in map coordinates, and NaN or infinite vertices, in every format."""

import io
import re
import struct
import zipfile
import zlib

import numpy as np
import pytest
import trimesh

from synth import SynthError
from synth.rendering.job import RenderJob
from synth.sampling.object_group import collect_vertices
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS
from tests.cad import samples
from tests.cad.gltf_files import GltfWriter
from tests.support import read_images, read_label_boxes, render_scene, write_scene

EXTENTS = np.array([0.04, 0.03, 0.02])
BOX = trimesh.creation.box(EXTENTS)
RING = trimesh.creation.annulus(0.02, 0.05, 0.03)
OFFSET = np.array([412_345.678, 5_612_345.321, 123.456])
NODE_OFFSETS = [OFFSET, OFFSET + np.array([0.1, 0.05, 0])]
NON_FINITE_SPELLINGS = "nan NaN -nan -nan(ind) inf -Infinity 1.#QNAN0 -1.#IND00 1.#INF 1e999"


def format_rows(rows, template="{} {} {}\n"):
    return "".join(template.format(*row) for row in np.asarray(rows).tolist())


def write_obj(points, faces=BOX.faces):
    return format_rows(points, "v {} {} {}\n") + format_rows(faces + 1, "f {} {} {}\n")


def write_text_stl(points):
    loop = "vertex {} {} {}\n" * 3
    facet = f"facet normal 0 0 0\nouter loop\n{loop}endloop\nendfacet\n"
    return f"solid a\n{format_rows(points[BOX.faces].reshape(-1, 9), facet)}endsolid a\n"


def write_binary_stl(points, attributes=0):
    rows = points[BOX.faces].reshape(-1, 9)
    facets = b"".join(struct.pack("<12fH", 0, 0, 0, *row, attributes) for row in rows)
    return bytes(80) + struct.pack("<I", len(rows)) + facets


def write_ply(points):
    return samples.build_ply(format_rows(points), format_rows(BOX.faces, "3 {} {} {}\n"))


def write_off(points):
    return "OFF\n8 12 0\n" + format_rows(points) + format_rows(BOX.faces, "3 {} {} {}\n")


def write_dae(points, offsets=((0, 0, 0),)):
    faces = f'<triangles count="12" material="m0">INPUT<p>{format_rows(BOX.faces)}</p></triangles>'
    text = samples.build_dae(format_rows(points), faces)
    node = re.search(r"<node name=\"plate\">(.*)</node>", text, re.DOTALL)
    nodes = format_rows(offsets, f"<node><translate>{{}} {{}} {{}}</translate>{node[1]}</node>")
    return text.replace(node[0], nodes)


def write_3mf(points, offsets=((0, 0, 0),)):
    source = zipfile.ZipFile(io.BytesIO(samples.build_3mf("", [""], "meter")))
    vertices = format_rows(points, '<vertex x="{}" y="{}" z="{}"/>')
    items = format_rows(offsets, '<item objectid="2" transform="1 0 0 0 1 0 0 0 1 {} {} {}"/>')
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as package:
        for name in source.namelist():
            content = source.read(name).replace(b' pid="1" pindex="0"', b"")
            content = re.sub(rb"(<vertex [^>]*>)+", vertices.encode(), content)
            package.writestr(name, content.replace(b'<item objectid="3"/>', items.encode()))
    return buffer.getvalue()


def write_glb(points, offsets=((0, 0, 0),)):
    writer = GltfWriter()
    primitive = writer.add_plain_primitive(BOX.faces, {"POSITION": points[:, [0, 2, 1]]})
    for x, y, z in np.array(offsets, float).tolist():
        writer.add_mesh_node(primitive, translation=[x, z, -y])
    return writer.to_glb()


def write_usda(points, offsets=((0, 0, 0),)):
    mesh = (
        f'def Mesh "m" {{\npoint3f[] points = [{format_rows(points, "({}, {}, {}),")}]\n'
        f"int[] faceVertexCounts = {[3] * 12}\n"
        f"int[] faceVertexIndices = {BOX.faces.ravel().tolist()}\n}}\n"
    )
    nodes = "".join(
        f'def Xform "n{index}" {{\ndouble3 xformOp:translate = {tuple(offset)}\n'
        f'uniform token[] xformOpOrder = ["xformOp:translate"]\n{mesh}}}\n'
        for index, offset in enumerate(np.array(offsets).tolist())
    )
    return f'#usda 1.0\n(metersPerUnit = 1\nupAxis = "Z")\ndef Xform "site" {{\n{nodes}}}\n'


def build_fbx_tree(points, offsets):
    """Return `(name, values, children)` records, with bytes for a pair of class and name."""

    def build_properties(*rows):
        return "Properties70", [], [("P", row, []) for row in rows]

    axes = {"UpAxis": 2, "FrontAxis": 1, "FrontAxisSign": -1, "CoordAxis": 0}
    settings = [[name, "int", "Integer", "", value] for name, value in axes.items()]
    settings.append(["UnitScaleFactor", "double", "Number", "", 100.0])
    indices = np.column_stack([BOX.faces[:, :2], ~BOX.faces[:, 2]]).ravel().astype("<i4")
    arrays = [("Vertices", [points.ravel()], []), ("PolygonVertexIndex", [indices], [])]
    objects, connections = [("Geometry", [1, b"Geometry::box", "Mesh"], arrays)], []
    for object_id, offset in enumerate(np.array(offsets, float).tolist(), 2):
        properties = build_properties(["Lcl Translation", "Lcl Translation", "", "A", *offset])
        objects.append(("Model", [object_id, b"Model::box", "Mesh"], [properties]))
        connections += [("C", ["OO", object_id, 0], []), ("C", ["OO", 1, object_id], [])]
    return [
        ("FBXHeaderExtension", [], [("FBXVersion", [7400], [])]),
        ("GlobalSettings", [], [build_properties(*settings)]),
        ("Objects", [], objects),
        ("Connections", [], connections),
    ]


def write_text_fbx(points, offsets=((0, 0, 0),)):
    def format_value(value):
        if isinstance(value, np.ndarray):
            return f"*{len(value)} {{\na: {','.join(map(str, value.tolist()))}\n}}"
        value = value.decode() if isinstance(value, bytes) else value
        return f'"{value}"' if isinstance(value, str) else str(value)

    def format_record(name, values, children):
        body = f" {{\n{''.join(format_record(*child) for child in children)}}}" if children else ""
        return f"{name}: {', '.join(map(format_value, values))}{body}\n"

    records = "".join(format_record(*record) for record in build_fbx_tree(points, offsets))
    return f"; FBX 7.4.0 project file\n{records}"


def write_binary_fbx(points, offsets=((0, 0, 0),)):
    def pack_value(value):
        if isinstance(value, np.ndarray):
            data = zlib.compress(value.tobytes())
            code = b"d" if value.dtype.kind == "f" else b"i"
            return code + struct.pack("<III", len(value), 1, len(data)) + data
        if isinstance(value, int | float):
            return struct.pack(*(("<ci", b"I") if isinstance(value, int) else ("<cd", b"D")), value)
        data = value.encode() if isinstance(value, str) else b"\0\1".join(value.split(b"::")[::-1])
        return b"S" + struct.pack("<I", len(data)) + data

    def pack_records(records, position):
        content = b""
        for name, values, children in records:
            packed = b"".join(map(pack_value, values))
            end = position + len(content) + 13 + len(name) + len(packed)
            nested = pack_records(children, end) if children else b""
            header = struct.pack("<IIIB", end + len(nested), len(values), len(packed), len(name))
            content += header + name.encode() + packed + nested
        return content + bytes(13)

    header = b"Kaydara FBX Binary  \0\x1a\0" + struct.pack("<I", 7400)
    return header + pack_records(build_fbx_tree(points, offsets), len(header))


def write_step(points, offsets=((0, 0, 0),)):
    return samples.build_step(
        EXTENTS * 1000, np.multiply(offsets, 1000), (9, 9, 9), corner=points[0] * 1000
    )


TEXT_WRITERS = {
    "a.obj": write_obj,
    "text.stl": write_text_stl,
    "a.ply": write_ply,
    "a.off": write_off,
    "a.dae": write_dae,
    "text.fbx": write_text_fbx,
}
FLOAT64_WRITERS = TEXT_WRITERS | {
    "a.3mf": write_3mf,
    "binary.fbx": write_binary_fbx,
    "a.step": write_step,
}
WRITERS = FLOAT64_WRITERS | {
    "binary.stl": write_binary_stl,
    "a.glb": write_glb,
    "a.usda": write_usda,
}


def compute_bounds(model):
    points = [trimesh.transform_points(p.mesh.vertices, p.link_from_mesh) for p in model.components]
    return np.array([np.concatenate(points).min(axis=0), np.concatenate(points).max(axis=0)])


@pytest.mark.parametrize("name", FLOAT64_WRITERS)
def test_reader_far_vertices_keep_their_coordinates(load, name):
    model = load(name, WRITERS[name](BOX.vertices + OFFSET))
    assert model.extents_m == pytest.approx(EXTENTS, abs=1e-7)
    assert model.area_m2 == pytest.approx(BOX.area, rel=1e-5)
    assert np.allclose(compute_bounds(model) - OFFSET, BOX.bounds, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["a.dae", "a.3mf", "text.fbx", "binary.fbx", "a.step", "a.glb", "a.usda"]
)
def test_reader_far_nodes_keep_their_arrangement(load, name):
    model = load(name, WRITERS[name](BOX.vertices, NODE_OFFSETS))
    assert model.extents_m == pytest.approx([0.14, 0.08, 0.02], abs=1e-7)
    assert np.allclose(compute_bounds(model)[0] - OFFSET, BOX.bounds[0], atol=1e-6)


def test_reader_far_concave_polygon_keeps_its_area(load):
    points = format_rows(np.c_[samples.U_SHAPE, np.zeros(8)] / 100 + OFFSET)
    mesh = load("a.off", f"OFF\n8 1 0\n{points}8 0 1 2 3 4 5 6 7\n").mesh
    assert trimesh.Trimesh(mesh.vertices, mesh.triangles).area == pytest.approx(7e-4, rel=1e-5)


@pytest.mark.parametrize("name", ["binary.stl", "a.glb"])
def test_reader_far_float32_vertices_are_reported_or_refused(load, name):
    problems = load(name, WRITERS[name](BOX.vertices + 5000)).problems
    assert any("coordinates are rounded to 1.2% of its size" in problem for problem in problems)
    with pytest.raises(SynthError, match="rounded to over 25% of its size"):
        load(name, WRITERS[name](BOX.vertices + OFFSET))


@pytest.mark.parametrize("position", [{}, {"position": [0, 0, 0]}], ids=["scattered", "fixed"])
def test_render_far_part_equals_near_part(tmp_path, position):
    outputs = []
    for name, offset in (("near", 0), ("far", OFFSET)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "ring.obj").write_text(write_obj(RING.vertices + offset, RING.faces))
        entry = {"class": "ring", "model": "ring.obj", "material": {"hsv": [20, 0.7, 0.9]}}
        camera = {"resolution": [160, 120]}
        outputs.append(render_scene(tmp_path / name, [entry | position], camera=camera))
    [[(_, near_box)]], [[(_, far_box)]] = map(read_label_boxes, outputs)
    [near_image], [far_image] = map(read_images, outputs)
    assert np.allclose(far_box, near_box, atol=0.05)
    assert abs(far_image.astype(int) - near_image).mean() < 0.5


@pytest.fixture
def sample_bounds(tmp_path, blender):
    """Return each placement's bounds, and the notes, for boxes at `offsets` in their files."""

    def plan(offsets, entries, **settings):
        objects = []
        for index, (offset, entry) in enumerate(zip(offsets, entries, strict=True)):
            (tmp_path / f"{index}.obj").write_text(write_obj(BOX.vertices + offset))
            objects.append({"class": "a", "model": f"{index}.obj", "position": [0, 0, 0]} | entry)
        job = RenderJob(write_scene(tmp_path, objects, **settings), Overrides(), NULL_PROGRESS)
        job.library.convert_models(blender)
        points = [collect_vertices([placement]) for placement in job.sample_frame(0).placements]
        return np.array(
            [[p.min(axis=0), p.max(axis=0)] for p in points]
        ), job.library.list_warnings()

    return plan


def test_relocation_files_of_one_site_keep_their_arrangement(sample_bounds):
    bounds, notes = sample_bounds([*NODE_OFFSETS, OFFSET + 9], [{}, {}, {"position": [0, 0, 1]}])
    assert np.allclose(bounds.mean(axis=1), [[0, 0, 0], [0.1, 0.05, 0], [0, 0, 1]], atol=1e-6)
    assert "0.obj lies 5,627 km from its origin" in notes[0]
    assert "(412345.678, 5612345.321, 123.456)" in notes[0]


def test_relocation_base_at_zero_elevation_stays_on_the_floor(sample_bounds):
    [bounds], _ = sample_bounds([[*OFFSET[:2], 0.01]], [{}])
    assert np.allclose(bounds, [[-0.02, -0.015, 0], [0.02, 0.015, 0.02]], atol=1e-6)


def test_relocation_position_that_cancels_the_offset_is_kept(sample_bounds):
    [bounds], notes = sample_bounds([[1500.1, 0, 0]], [{"position": [-1500, 0, 0]}])
    assert np.allclose(bounds.mean(axis=0), [0.1, 0, 0], atol=1e-6)
    assert not notes


def test_relocation_camera_in_file_coordinates_keeps_the_origin(sample_bounds):
    camera = {"position": [1500, -1, 0], "look_at": [1500, 0, 0]}
    [bounds], _ = sample_bounds([[1500, 0, 0]], [{}], camera=camera)
    assert np.allclose(bounds.mean(axis=0), [1500, 0, 0], atol=1e-6)


def replace_coordinate(value):
    points = np.array(BOX.vertices) + 0.5
    points[3, 2] = value
    return points


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.step"])
def test_reader_non_finite_vertex_is_refused(load, name, value):
    reason = "cannot be read" if name == "a.3mf" else "holds invalid numbers"
    with pytest.raises(SynthError, match=f"{name} {reason}"):
        load(name, WRITERS[name](replace_coordinate(value)))


def test_stl_reader_non_finite_vertex_with_colours_is_refused(load):
    with pytest.raises(SynthError, match=r"NaN or infinite, at \(0.48, 0.515, nan\)"):
        load("a.stl", write_binary_stl(replace_coordinate(np.nan), attributes=0x801F))


@pytest.mark.parametrize("name", TEXT_WRITERS)
def test_reader_any_spelling_of_non_finite_vertex_is_refused(load, name):
    text = WRITERS[name](replace_coordinate(777))
    reason = {"a.obj": r".*line 4 \(v 0.48 0.515 ", "text.stl": r".*line 5 \(vertex 0.48 0.515 "}
    for spelling in NON_FINITE_SPELLINGS.split():
        with pytest.raises(SynthError, match=name + reason.get(name, " (cannot|holds invalid)")):
            load(name, text.replace("777.0", spelling))


@pytest.mark.parametrize("spelling", NON_FINITE_SPELLINGS.split())
def test_step_reader_non_finite_point_is_refused(load, spelling):
    text = write_step(BOX.vertices).replace("20.000000000", spelling, 1)
    with pytest.raises(SynthError, match="NaN or infinite, at CARTESIAN_POINT"):
        load("a.step", text)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_iges_reader_non_finite_point_is_refused(load, value):
    with pytest.raises(SynthError, match=f"NaN or infinite, at {value}"):
        load("a.igs", samples.build_iges_rectangle(value, 3.0))


def test_reduction_far_assembly_keeps_its_size_and_position(load):
    sphere = trimesh.creation.icosphere(3, 0.05)
    model = load("a.obj", write_obj(sphere.vertices + OFFSET, sphere.faces), max_triangles=500)
    assert len(model.mesh.triangles) <= 500
    assert np.allclose(compute_bounds(model) - OFFSET, sphere.bounds, atol=1e-3)


def test_obj_reader_unused_non_finite_vertex_is_dropped(load):
    text = write_obj(BOX.vertices + 0.5) + "v nan nan nan\nv .5 5e-1 1E+012 # valid\n"
    assert load("a.obj", text).extents_m == pytest.approx(EXTENTS, abs=1e-6)


@pytest.mark.parametrize("spelling", ["nan", "-1.#IND00", "-nan(ind)"])
def test_stl_reader_non_finite_normals_are_ignored(load, spelling):
    text = write_text_stl(BOX.vertices).replace("0 0 0", " ".join([spelling] * 3), 1)
    assert load("a.stl", text).extents_m == pytest.approx(EXTENTS)
