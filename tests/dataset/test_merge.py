import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import synth
from synth.cli import main
from synth.dataset.manifest import Manifest, Shard
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS
from tests.support import read_contents, write_scene

SQUARE = "v 0 0 0\nv .1 0 0\nv .1 .1 0\nv 0 .1 .05\nf 1 2 3\nf 1 3 4\n"


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def get_shard_path(number):
    return Path(f"datasets/scene-shard-{number}-of-3")


def write_shared_scene(directory, line_end="\n"):
    objects = [
        {"class": "a", "model": "a.obj", "count": [0, 3], "material": {"hsv": [9, 0.7, 0.6]}}
    ]
    write_scene(directory, objects, frames=11, environment={}, camera={"resolution": [64, 48]})
    (directory / "a.obj").write_text(SQUARE, newline=line_end)


@pytest.fixture(scope="module")
def rendered_directory(tmp_path_factory):
    """Return a directory with an unsharded run, and copies of three hosts' shards."""
    root = tmp_path_factory.mktemp("lab")
    write_shared_scene(root / "hub")
    with pytest.MonkeyPatch.context() as patch:
        for number, line_end in enumerate(["\n", "\r\n", "\n"], start=1):
            write_shared_scene(root / f"pc {number}", line_end)
            patch.chdir(root / f"pc {number}")
            assert "Scene: scene.yaml" in run_cli("render", "--shard", f"{number}/3").output
            shutil.copytree("datasets", root / "hub/datasets", dirs_exist_ok=True)
        patch.chdir(root / "hub")
        run_cli("render", "--out", "single")
    return root / "hub"


@pytest.fixture(autouse=True)
def _use_copy_of_rendered_directory(rendered_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(rendered_directory, tmp_path / "hub"))


def run_failing_merge(*arguments):
    result = run_cli("merge", *arguments)
    assert result.exit_code == 1 and not Path("datasets/scene").exists()
    return result.output


def run_repair_commands(message):
    """Run the commands in `message`, and assert that the merge equals the unsharded run."""
    commands = [line for line in message.splitlines() if line.startswith("  synth ")]
    assert commands
    if "synth merge" not in commands[-1]:
        commands.append("synth merge")
    for command in commands:
        assert run_cli(*shlex.split(command, posix=os.name != "nt")[1:]).exit_code == 0
    assert read_contents(Path("datasets/scene")) == read_contents(Path("single"))


def test_merge_of_all_shards_equals_the_single_run_and_shares_no_file():
    before = [read_contents(get_shard_path(number)) for number in (1, 2, 3)]
    assert run_cli("merge").exit_code == 0
    assert read_contents(Path("datasets/scene")) == read_contents(Path("single"))
    assert [read_contents(get_shard_path(number)) for number in (1, 2, 3)] == before
    assert {path.stat().st_nlink for path in Path("datasets/scene").glob("*/*/*")} == {1}
    assert "11 frames, 0 of them new" in run_cli("merge").output


def test_merge_with_other_record_directories_ignores_them():
    shutil.copytree("single", "datasets/augmented")
    Path("datasets/augmented/synth.json").rename("datasets/augmented/augment.json")
    Path("notes/records").mkdir(parents=True)
    Path("records").mkdir()
    assert read_contents(synth.merge().folder) == read_contents(Path("single"))


def test_merge_with_shard_of_renamed_scene_finds_it():
    shutil.rmtree(get_shard_path(2))
    synth.render(shutil.copy("scene.yaml", "bracket.yaml"), shard="2/3")
    assert synth.merge().frames == 11


def test_merge_with_shard_passed_twice_uses_it_once():
    assert synth.merge(["datasets", get_shard_path(1).absolute()]).frames == 11


def test_merge_when_linking_fails_copies(monkeypatch):
    def fail_to_link(*_):
        raise OSError("cross-device link")

    monkeypatch.setattr(os, "link", fail_to_link)
    assert read_contents(synth.merge("datasets", "copy", images="link").folder) == read_contents(
        Path("single")
    )
    assert Path("copy/images/val/000004.png").stat().st_nlink == 1


def test_merge_with_missing_shard_prints_repair_command():
    shutil.rmtree(get_shard_path(2))
    message = run_failing_merge()
    assert "Shard 2/3 is missing" in message
    run_repair_commands(message)


def test_merge_with_corrupt_and_missing_frames_prints_repair_command():
    for file in (
        get_shard_path(1) / "images/train/000003.png",
        get_shard_path(2) / "records/val/000004.json",
    ):
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    (get_shard_path(2) / "records/train/000007.json").unlink()
    message = run_failing_merge()
    assert "damaged frames: 000003" in message
    assert "missing frames: 000007; and damaged frames: 000004" in message
    run_repair_commands(message)


def test_merge_with_corrupt_manifest_prints_repair_command():
    (get_shard_path(3) / "synth.json").write_text("{")
    message = run_failing_merge()
    assert "synth.json is damaged" in message
    run_repair_commands(message)


def test_merge_with_partly_copied_shard_prints_repair_command():
    for name in ("synth.json", "images/train/000005.png", "records/train/000008.json"):
        (get_shard_path(3) / name).unlink()
    (get_shard_path(3) / "images/train/000005.png").write_bytes(b"\x89PNG")
    message = run_failing_merge()
    assert "synth.json is missing" in message and "Shard 3/3 is missing" not in message
    assert "missing frames: 000008; and damaged frames: 000005" in message
    run_repair_commands(message)


def test_merge_with_no_valid_frame_in_shard_prints_repair_command():
    (get_shard_path(3) / "synth.json").write_text("")
    shutil.rmtree(get_shard_path(3) / "images")
    message = run_failing_merge()
    assert "no frame there is of this run" in message
    run_repair_commands(message)


def test_run_id_with_reordered_keypoints_differs():
    def build_keypoint_manifest(*names):
        return build_manifest(keypoints={name: [0, 0, len(name)] for name in names})

    first, second = build_keypoint_manifest("tip", "model"), build_keypoint_manifest("model", "tip")
    assert (
        first.run_id != second.run_id
        and "objects[0].keypoints is" in first.describe_differences(second)
    )
    first.write(Path())
    assert (
        Manifest.read(Path()).run_id
        == first.run_id
        == build_keypoint_manifest("tip", "model").run_id
    )


def build_manifest(**entry):
    scene = write_scene(Path(), [{"class": "a", "model": "a.obj"} | entry])
    return RenderJob(scene, Overrides(), NULL_PROGRESS).build_manifest(None)


@pytest.mark.parametrize("entry", [{"max_triangles": 100}, {"parts": {"lid": {"class": "lid"}}}])
def test_run_id_with_decimated_or_partitioned_model_depends_on_content(entry):
    before = build_manifest(**entry)
    shutil.copy("a.obj", "moved.obj")
    assert build_manifest(**entry, model="moved.obj").run_id == before.run_id
    Path("a.obj").write_text(SQUARE.replace(".05", ".06"))
    assert "the content of objects[0].model is" in build_manifest(**entry).describe_differences(
        before
    )


def test_run_id_with_reordered_parts_differs():
    lid, pin = {"lid": {"class": "lid"}}, {"pin": {"class": "pin"}}
    first, second = build_manifest(parts=lid | pin), build_manifest(parts=pin | lid)
    assert first.classes != second.classes and first.run_id != second.run_id
    assert first.describe_differences(second).startswith("the order of objects[0].parts is")


def test_merge_with_several_errors_prints_commands_in_execution_order():
    shutil.copytree(get_shard_path(1), "datasets/again")
    (get_shard_path(2) / "images/val/000004.png").unlink()
    assert [line.split()[1] for line in run_failing_merge().splitlines() if line[0] == " "] == [
        "render",
        "merge",
    ]


def test_run_id_with_resolution_override_equal_to_the_scene_is_unchanged():
    camera = {"resolution": [64, 48], "intrinsics": {"fx": 60, "fy": 60, "cx": 31.7, "cy": 23.1}}
    scene = write_scene(Path(), [{"class": "a", "model": "a.obj"}], camera=camera)
    jobs = (
        RenderJob(scene, Overrides(resolution=size), NULL_PROGRESS) for size in (None, (64, 48))
    )
    assert len({job.build_manifest(None).run_id for job in jobs}) == 1


def test_merge_with_duplicate_shard_prints_repair_command():
    shutil.copytree(get_shard_path(1), "datasets/again")
    message = run_failing_merge()
    assert "Shard 1/3 is doubled" in message
    run_repair_commands(message)


@pytest.mark.parametrize("change", ["seed", "model"])
def test_merge_with_shard_of_another_run_prints_repair_command(change):
    shutil.rmtree(get_shard_path(1))
    if change == "model":
        Path("a.obj").write_text(SQUARE.replace(".05", ".06"))
    synth.render(shard="1/3", seed=int(change == "seed"))
    Path("a.obj").write_text(SQUARE)
    cause = {"seed": "seed is 1, not 0", "model": "the content of objects[0].model is"}[change]
    message = run_failing_merge()
    assert f"{get_shard_path(1)} is foreign: {cause}" in message
    run_repair_commands(message)


def test_merge_with_shorter_shard_prints_command_that_extends_it():
    shutil.rmtree(get_shard_path(3))
    synth.render(shard="3/3", frames=6)
    message = run_failing_merge()
    assert "missing frames: 000008" in message
    run_repair_commands(message)


def test_merge_into_shard_or_unrelated_directory_fails():
    assert "is an input" in run_failing_merge("--out", str(get_shard_path(1)))
    assert "is not empty" in run_failing_merge("--out", ".")


def test_shard_indices_for_any_run_are_an_even_partition():
    rng = np.random.default_rng(0)
    for frame_count, count in rng.integers(1, [500, 20], (100, 2)):
        index_ranges = [
            Shard(number, count).get_frame_indices(frame_count) for number in range(1, count + 1)
        ]
        assert sorted(index for indices in index_ranges for index in indices) == list(
            range(frame_count)
        )
        assert np.ptp([len(indices) for indices in index_ranges]) <= 1
