"""Compressed, quantised, skinned and morphed glTF, against the arrays that were encoded."""

from functools import partial

import numpy as np
import pytest
import trimesh

from synth import SynthError
from synth.core.mesh import decode_texture
from tests.cad.gltf_files import KTX2_IMAGES, GltfWriter
from tests.cad.samples import png

SPHERE = trimesh.creation.icosphere(3)
BOX = trimesh.creation.box()
CODECS = {
    "KHR_draco_mesh_compression": GltfWriter.add_draco_primitive,
    **{
        name: partial(GltfWriter.add_meshopt_primitive, extension=name)
        for name in ("EXT_meshopt_compression", "KHR_meshopt_compression")
    },
}


def compute_attributes(points):
    """Return attributes that are functions of position, as the codecs reorder vertices."""
    normals = trimesh.unitize(points * [1, 1.3, 1])  # not those that a repair would compute
    return {
        "POSITION": points,
        "NORMAL": normals,
        "TEXCOORD_0": points[:, :2] / 2 + 0.5,
        "COLOR_0": np.c_[points / 2 + 0.5, np.ones(len(points))],
    }


def write_textured_sphere(add_primitive):
    writer = GltfWriter()
    primitive = add_primitive(writer, SPHERE.faces, compute_attributes(np.array(SPHERE.vertices)))
    image = writer.append("images", {"bufferView": writer.add_view(png()), "mimeType": "image/png"})
    primitive["material"] = writer.add_textured_material({"source": image})
    writer.add_mesh_node(primitive, name="ball")
    return writer


def to_gltf_axes(vectors):
    return vectors[..., [0, 2, 1]] * [1, 1, -1]


@pytest.mark.parametrize("extension", CODECS)
def test_gltf_reader_compressed_mesh_keeps_attributes_and_material(load, extension):
    writer = write_textured_sphere(CODECS[extension])
    assert extension in writer.document["extensionsRequired"]
    plain = write_textured_sphere(GltfWriter.add_plain_primitive)
    assert len(writer.binary) < 0.5 * len(plain.binary)

    model = load("ball.glb", writer.to_glb())
    mesh = model.mesh
    assert (model.triangles, model.names) == (len(SPHERE.faces), ["ball"])
    assert model.area_m2 == pytest.approx(SPHERE.area, rel=1e-3)
    expected = compute_attributes(to_gltf_axes(mesh.vertices))
    assert np.allclose(to_gltf_axes(mesh.read_array("normals")), expected["NORMAL"], atol=3e-3)
    expected_uvs = expected["TEXCOORD_0"] * [1, -1] + [0, 1]
    assert np.allclose(mesh.read_array("uvs"), expected_uvs[mesh.triangles], atol=1e-3)
    assert np.allclose(mesh.read_array("colours"), expected["COLOR_0"][mesh.triangles], atol=3e-3)
    [surface] = mesh.materials
    assert (surface.metal, surface.roughness) == (0.25, 0.75)
    assert mesh.read_array(surface.texture).tobytes() == png()


@pytest.mark.parametrize("extension", CODECS)
def test_gltf_reader_corrupt_compressed_data_is_refused(load, extension):
    writer = write_textured_sphere(CODECS[extension])
    writer.binary = bytes(len(writer.binary))
    with pytest.raises(SynthError, match=r"ball\.glb cannot be read"):
        load("ball.glb", writer.to_glb())


def test_gltf_reader_quantised_positions_use_node_scale(load):
    writer = GltfWriter()
    writer.require_extension("KHR_mesh_quantization")
    primitive = writer.add_plain_primitive(BOX.faces, {})
    primitive["attributes"]["POSITION"] = writer.add_accessor((BOX.vertices + 0.5) * 60_000, "u2")
    writer.add_mesh_node(primitive, scale=[1e-6, 2e-6, 3e-6])
    assert load("box.glb", writer.to_glb()).extents_m == pytest.approx([0.06, 0.18, 0.12])


def test_gltf_reader_skin_and_morph_target_pose_the_mesh(load):
    writer = GltfWriter()
    is_top = BOX.vertices[:, 1] > 0
    weights = np.column_stack([~is_top, is_top, np.zeros((8, 2))])
    primitive = writer.add_plain_primitive(
        BOX.faces, {"POSITION": BOX.vertices, "WEIGHTS_0": weights}
    )
    primitive["attributes"]["JOINTS_0"] = writer.add_accessor([[0, 1, 0, 0]] * 8, "u1")
    primitive["targets"] = [{"POSITION": writer.add_accessor(BOX.vertices * [1, 0, 0])}]
    writer.add_mesh_node(primitive, skin=0, weights=[0.5], scale=[9, 9, 9])
    joints = [writer.append("nodes", {"translation": [0, height, 0]}) for height in (0, 3)]
    inverse_binds = [trimesh.transformations.translation_matrix([0, -y, 0]).T for y in (0, 1)]
    skin = {"joints": joints, "inverseBindMatrices": writer.add_accessor(inverse_binds)}
    writer.append("skins", skin)
    assert load("box.glb", writer.to_glb()).extents_m == pytest.approx([1.5, 1, 3])


def write_ktx2_box(image):
    writer = GltfWriter()
    writer.require_extension("KHR_texture_basisu")
    if isinstance(image, bytes):
        image = {"name": "skin", "bufferView": writer.add_view(image), "mimeType": "image/ktx2"}
    source = {"source": writer.append("images", image)}
    primitive = writer.add_plain_primitive(BOX.faces, compute_attributes(BOX.vertices))
    texture = {"extensions": {"KHR_texture_basisu": source}}
    writer.add_mesh_node(primitive | {"material": writer.add_textured_material(texture)})
    return writer.to_glb()


@pytest.mark.parametrize("is_embedded", [True, False])
@pytest.mark.parametrize("codec", KTX2_IMAGES)
def test_gltf_reader_ktx2_texture_is_decoded(load, tmp_path, codec, is_embedded):
    (tmp_path / "skin.ktx2").write_bytes(KTX2_IMAGES[codec])
    image = KTX2_IMAGES[codec] if is_embedded else {"uri": "skin.ktx2"}
    mesh = load("box.glb", write_ktx2_box(image)).mesh
    pixels = decode_texture(mesh.read_array(mesh.materials[0].texture))
    assert np.allclose(pixels[[0, 7], 0, :3], [(200, 40, 40), (20, 60, 220)], atol=6)


def test_gltf_reader_truncated_ktx2_texture_is_refused_by_name(load):
    with pytest.raises(SynthError, match="has a KTX2 texture, skin, that cannot be decoded"):
        load("box.glb", write_ktx2_box(KTX2_IMAGES["uastc"][:100]))
