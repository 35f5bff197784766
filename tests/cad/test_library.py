"""Named parts, warnings and the cache."""

import pickle
import shutil

import numpy as np
import pytest
import trimesh

from synth import SynthError
from synth.cad import conversion
from synth.cad.library import ModelLibrary
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides, load_scene
from synth.utils.progress import NULL_PROGRESS
from tests.cad import samples
from tests.support import read_images, read_label_boxes, render_scene, write_scene

RED, BLUE = {"hsv": [0, 1, 1]}, {"hsv": [240, 1, 1]}


@pytest.fixture
def machine(tmp_path):
    """A green plate, and before it two motors, each of an unpainted case and a shaft."""
    box, move = trimesh.creation.box, trimesh.transformations.translation_matrix
    parts = [("plate", None, samples.apply_colour(box([0.6, 0.3, 0.01]), (0, 1.0, 0)), np.eye(4))]
    case, shaft = box([0.1, 0.1, 0.002]), box([0.02, 0.05, 0.002])
    for index, x in enumerate((-0.2, 0.2), 1):
        parts += [
            (f"Motor:{index}", None, None, move([x, 0, 0.05])),
            (f"motor case:{index}", f"Motor:{index}", case, np.eye(4)),
            (f"shaft:{index}", f"Motor:{index}", shaft, move([0, 0.075, 0])),
        ]
    (tmp_path / "machine.glb").write_bytes(samples.build_assembly_glb(parts))
    return {"model": "machine.glb", "position": [0, 1.051, 0]}


@pytest.fixture
def create_job(tmp_path, blender):
    def create_converted_job(*objects, **settings):
        job = RenderJob(write_scene(tmp_path, objects, **settings), Overrides(), NULL_PROGRESS)
        job.library.convert_models(blender)
        return job

    return create_converted_job


def test_render_with_named_parts_gives_each_a_box_and_material(tmp_path, machine):
    parts = {"motor*": {"class": "motor", "material": BLUE}, "Shaft": {"material": RED}}
    directory = render_scene(tmp_path, [machine | {"class": "machine", "parts": parts}])
    [[plate, *motors]], [image] = read_label_boxes(directory), read_images(directory)
    assert [plate[0], *(class_id for class_id, _ in motors)] == [0, 1, 1]
    boxes = sorted(box.tolist() for _, box in motors)
    assert np.allclose(boxes, [[30, 40, 50, 70], [110, 40, 130, 70]], atol=0.2)
    assert image[[60, 44, 60], [40, 40, 80]].argmax(axis=1).tolist() == [2, 0, 1]


def test_part_copies_with_a_class_share_a_mesh_and_keep_their_poses(create_job, machine):
    job = create_job(machine | {"parts": {"shaft": {"class": "shaft"}}, "units": "cm"})
    frame = job.sample_frame(0)
    assert [item.entry for item in frame.instances] == ["objects[0].parts.shaft"] * 2
    poses = np.array([item.world_from_model for item in frame.instances])
    assert sorted(poses[:, 0, 3]) == pytest.approx([-0.002, 0.002])
    assert np.linalg.det(poses) == pytest.approx([1, 1])
    pass_ids = {item.pass_id for item in frame.instances}
    assert len({item.mesh for item in frame.placements if item.pass_id in pass_ids}) == 1


def test_robot_link_with_a_class_is_labelled(create_job, tmp_path):
    visual = '<visual><geometry><box size="1 1 1"/></geometry></visual>'
    (tmp_path / "r.urdf").write_text(
        f'<robot><link name="base">{visual}</link><link name="hand">{visual * 2}</link>'
        '<joint name="j" type="fixed"><parent link="base"/><child link="hand"/></joint></robot>'
    )
    entry = {"model": "r.urdf", "position": [0, 0, 0], "parts": {"hand": {"class": "hand"}}}
    frame = create_job(entry).sample_frame(0)
    [hand] = frame.instances
    assert [item.pass_id == hand.pass_id for item in frame.placements] == [False, True, True]


def test_library_with_unknown_part_suggests_the_nearest_name(create_job, machine):
    with pytest.raises(SynthError, match=r"machine\.glb has no part 'shafft'.*'shaft'"):
        create_job(machine | {"parts": {"shafft": {"class": "shaft"}}})


def test_library_with_colourless_surfaces_randomises_them_and_warns(create_job, machine):
    job = create_job(machine | {"class": "machine"}, environment={})
    [warning] = job.library.list_warnings()
    assert "machine.glb" in warning and "synth match" in warning
    components = job.library.models["machine.glb"].components
    assert [(len(item.mesh.triangles), item.colourless) for item in components] == [
        (12, False),
        (48, True),
    ]
    matched = create_job(machine | {"class": "machine", "material": RED}, environment={})
    assert not matched.library.list_warnings()
    meshes = {item.mesh for item in components}
    mesh_names = {item.mesh.name for item in components}
    assert (
        len(
            {
                p.material_override.rgb
                for p in matched.sample_frame(0).placements
                if p.mesh.name in mesh_names
            }
        )
        == 1
    )
    assert (
        len(
            {
                p.material_override.rgb
                for n in range(4)
                for p in job.sample_frame(n).placements
                if p.mesh in meshes
            }
        )
        > 2
    )


def test_library_with_implausible_size_suggests_millimetres(create_job):
    [warning] = create_job({"class": "a", "box": [40, 20, 10]}).library.list_warnings()
    assert "40 m long" in warning and "units: mm" in warning


def test_library_with_renamed_file_uses_the_cache(create_job, machine, tmp_path, monkeypatch):
    first = create_job(machine | {"class": "a"}).library
    shutil.move(tmp_path / "machine.glb", tmp_path / "renamed.glb")
    monkeypatch.setattr(conversion, "BlenderClient", None)
    entries = [{"class": "a", "model": "renamed.glb"}] * 2
    entries[1] = entries[0] | {"parts": {"plate": {"material": RED}}}
    path = write_scene(tmp_path, entries)
    (second := ModelLibrary(load_scene(path), path)).convert_models()
    assert second.models["renamed.glb"].digest == first.models["machine.glb"].digest
    models = pickle.loads(pickle.dumps(second.models)).values()
    mesh_names = {component.mesh.name for model in models for component in model.components}
    assert mesh_names == {file.name for file in second.cached_files}
