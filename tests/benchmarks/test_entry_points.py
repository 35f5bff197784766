"""Runs each benchmark at its smallest size, with no peer installed and no download."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
import yaml
from PIL import Image

pytestmark = pytest.mark.slow
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux system calls")

REPOSITORY_ROOT = Path(__file__).parents[2]
NUMBER_PATTERN = r"-?\d[\d,]*(?:\.\d+)?"
TRAINING_OPTIONS = "--model robonet-rt --steps 1 --resolution 64x48"

# Reports the counts of the export that it is given, as `peers/ultralytics_epoch.py` does.
ULTRALYTICS_STUB = f"""#!{sys.executable}
import pathlib, sys
export = pathlib.Path(sys.argv[3]).parent
labels = [line for path in export.glob("labels/*/*") for line in path.read_text().splitlines()]
print("0.0", len(list(export.glob("images/*/*"))), len(labels))
"""


def run_benchmark(command_line, *paths):
    """Return the stdout of `python -m benchmarks.<command_line>`, with `paths` appended."""
    module, *arguments = command_line.split()
    process = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{module}", *arguments, *paths],
        cwd=REPOSITORY_ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def assert_printed(output, template):
    """Assert that `output` contains `template`, in which each `#` matches a finite number."""
    pattern = NUMBER_PATTERN.join(map(re.escape, template.split("#")))
    assert re.search(pattern, output), f"expected {template!r} in:\n{output}"


def write_photo_set(directory, model_name):
    """Write a one-class set of four images, with its model."""
    for kind in ("images", "labels", "models"):
        (directory / kind).mkdir(parents=True)
    trimesh.creation.box([80, 100, 120]).export(directory / f"models/{model_name}.stl")
    rng = np.random.default_rng(0)
    for index in range(4):
        pixels = rng.integers(0, 60, (48, 64, 3), np.uint8)
        pixels[12:36, 16:48] = 200, 40, 40
        Image.fromarray(pixels).save(directory / f"images/{index}.png")
        (directory / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (directory / "data.yaml").write_text(yaml.safe_dump({"val": "images", "names": [model_name]}))
    return directory


@pytest.mark.parametrize(
    ("command_line", "template"),
    [
        ("render_speed cpu --frames 1 --resolution 32x18", "| synth paper | 1 | # | # |"),
        (
            "render_speed gpu --device cpu --frames 1 --resolution 32x18",
            "synth # frames/s, stock Cycles # frames/s: speed-up #",
        ),
        ("render_quality ssim --frames 1 --resolution 32x18 --samples 2", "| high | # | # |"),
        (
            "render_quality parts --frames 1 --resolution 32x24 --samples 2 --kinds Glass",
            "| Glass | # | # | # | # | # |",
        ),
        ("render_costs startup --resolution 32x18", "warm cache: # s"),
        ("render_costs memory --frames 1 --resolution 32x18", "| subprocess | # |"),
        ("render_costs environment --frames 1 --resolution 32x24", "| default | # |"),
        ("render_costs effects --frames 1 --resolution 32x18", "| 32x18 | # | # | # |"),
        ("render_costs assembly --parts 2 --resolution 32x24", "| 2 | 800 | # | # |"),
        ("label_error --frames 1", "| pincushion | # | # | # | # | # | 0 |"),
        (
            "colour_accuracy match --frames 2 --resolution 96x72 --lighting white",
            "| white | # | # | # | # | # | # of # |",
        ),
        pytest.param(
            "dataset_speed export --frames 20 --resolution 64x36 --jobs coco report",
            "| report | # | # | # |",
            marks=linux_only,
        ),
        pytest.param(
            "dataset_speed merge --frames 9 --resolution 32x18",
            "| resume | # | # | # |",
            marks=linux_only,
        ),
        pytest.param(
            "cluster_speed scaling --frames 4 --resolution 32x18",
            "Parallel efficiency: #%",
            marks=linux_only,
        ),
        (
            "cluster_speed throughput --frames 5 --resolution 32x18 --workers 1",
            "# frames/s of # MB each: # MB/s",
        ),
        ("soak faults --kills 5", "frames; 0 of # files differ"),
        ("soak drift --frames 4 --scene single_part", "| 4 | # | # | # |"),
    ],
    ids=lambda value: "-".join(value.partition(" --")[0].split()) if "#" not in value else "",
)
def test_benchmark_without_inputs_prints_figures(command_line, template):
    assert_printed(run_benchmark(command_line), template)


def test_real_photos_atwork_model_uses_its_distance_and_prints_score(tmp_path):
    photos = write_photo_set(tmp_path / "photos", "distance_tube")
    output = run_benchmark(
        f"real_photos --frames 4 {TRAINING_OPTIONS}", photos, tmp_path / "output"
    )
    assert_printed(output, "2 photos (held-out), # minutes in total: mAP50 # (# to #), mAP50-95 #")
    scene = yaml.safe_load((tmp_path / "output/scene.yaml").read_text())
    assert scene["camera"]["orbit"]["radius"] == [0.15, 1]


def test_ablation_degraded_photos_prints_score(tmp_path):
    photos = write_photo_set(tmp_path / "photos", "t_joint")
    command_line = f"ablation --rows colours-matched --degraded --frames 4 {TRAINING_OPTIONS}"
    output = run_benchmark(f"{command_line} --seeds 1", photos, tmp_path / "output")
    assert_printed(output, "| colours-matched | # | # to # | # |")


def test_against_blenderproc_without_peer_prints_synth_score(tmp_path):
    photos = write_photo_set(tmp_path / "photos", "holepuncher")
    command_line = f"against_blenderproc --synth-minutes 0 {TRAINING_OPTIONS}"
    output = run_benchmark(command_line, photos, tmp_path / "output")
    assert_printed(output, "| synth | 0 | 20 | # | # to # | # |")


def test_colour_accuracy_augment_prints_confusion(tmp_path):
    photos = write_photo_set(tmp_path, "box")
    output = run_benchmark("colour_accuracy augment --copies 1", photos)
    assert_printed(output, "| transfer | #% | #% |")


def test_detectors_train_then_detect_print_figures(tmp_path):
    options = "--models robonet-rt --steps 1 --frames 3 --test-frames 2 --resolution 192x128"
    output = run_benchmark(f"detectors train {options}", tmp_path)
    assert_printed(output, "| robonet-rt | # | # | # | 1 | # | #% | #% |")
    [run_directory] = tmp_path.glob("robonet-rt-*")
    output = run_benchmark("detectors detect --frames 2", run_directory, tmp_path / "test")
    assert_printed(output, "| Detector.find | # frames/s |")
    assert_printed(output, "| synth eval | # s |")


@linux_only
def test_ultralytics_compatibility_stub_interpreter_prints_counts(tmp_path, scara_dataset):
    stub_path = tmp_path / "python"
    stub_path.write_text(ULTRALYTICS_STUB)
    stub_path.chmod(0o755)
    output = run_benchmark("ultralytics_compatibility --dataset", scara_dataset, stub_path)
    assert_printed(output, "yolo-pose: Ultralytics 0.0 read 10 of 10 images and # of # labels")
