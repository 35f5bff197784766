import json
import subprocess
import sys
import time

import pytest
import timm
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import synth
from synth import SynthError
from synth.cli import main
from synth.detection.detector import Detector
from synth.detection.metadata import ModelMetadata
from synth.models import SIZES
from synth.models.anchor_free import AnchorFreeDetector, ImagePyramid
from synth.models.backbones import Backbone
from synth.training import api as training_api
from synth.training import trainer as training_trainer
from synth.training.config import Budget
from synth.training.trainer import select_validation_size
from tests.support import read_contents
from tests.training.toys import NAMES, RecordingProgress, write_toy_dataset


@pytest.fixture(scope="module")
def toy_dataset(tmp_path_factory):
    return write_toy_dataset(tmp_path_factory.mktemp("Würfel und so"))


@pytest.fixture(scope="module")
def tiny_options(tmp_path_factory):
    """Return the options of a tiny run, with backbone weights from a directory."""
    weights = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), weights / "model.safetensors")
    sizes = {"input_wh": (96, 64), "crop": 64, "batch": 4}
    return {"backbone": "test_resnet", "weights": weights, "workers": 0, "device": "cpu", **sizes}


@pytest.fixture
def skip_exports(monkeypatch):
    """Skip the chart and the ONNX export, which take most of a tiny run's time."""
    monkeypatch.setattr(training_trainer, "save_curves", lambda *_: None)
    monkeypatch.setattr(training_api, "export_onnx", lambda _, __, file: file.touch())


def test_train_command_exports_model_with_matching_eval_score(toy_dataset, tmp_path):
    options = "--backbone test_resnet --weights none --steps 60 --input 96x64 --crop 64 --batch 4"
    arguments = ["train", str(toy_dataset), "--out", str(tmp_path), *options.split()]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0 and "validation mAP50" in result.output
    assert Detector(tmp_path).class_names == NAMES and (tmp_path / "training.png").exists()
    score = json.loads((tmp_path / "training.json").read_text())["scores"][-1]
    evaluation = synth.evaluate(tmp_path, toy_dataset, report=False)
    assert evaluation.map50 > 0.9
    assert evaluation.map50_95 == pytest.approx(score["map50_95"], abs=0.01)
    threshold = json.loads((tmp_path / "training.json").read_text())["confidence"]
    assert evaluation.confidence == synth.Watch(tmp_path, toy_dataset).confidence == threshold < 0.5
    assert evaluation.f1 >= 0.8
    before = read_contents(tmp_path)
    assert "has completed its 60 steps" in CliRunner().invoke(main, arguments).output
    assert read_contents(tmp_path) == before


def test_train_after_interrupt_resumes_to_identical_weights(
    toy_dataset, tiny_options, tmp_path, skip_exports
):
    class InterruptingProgress(RecordingProgress):
        steps = 0

        def advance(self, steps=1):
            self.steps += steps
            if self.steps == 5:
                raise KeyboardInterrupt

    synth.train(toy_dataset, tmp_path / "whole", steps=9, **tiny_options)
    with pytest.raises(KeyboardInterrupt):
        synth.train(
            toy_dataset,
            tmp_path / "parts",
            steps=9,
            progress=InterruptingProgress(),
            **tiny_options,
        )
    synth.train(
        toy_dataset,
        tmp_path / "parts",
        steps=9,
        progress=(progress := RecordingProgress()),
        **tiny_options,
    )
    assert "Resuming from step 5" in progress.text
    uninterrupted, resumed = (
        load_file(tmp_path / f"{run}/checkpoint.safetensors") for run in ("whole", "parts")
    )
    assert uninterrupted.keys() == resumed.keys()
    assert all(torch.equal(uninterrupted[key], resumed[key]) for key in uninterrupted)


def test_train_on_resume_keeps_size_and_backbone(toy_dataset, tiny_options, tmp_path, skip_exports):
    synth.train(toy_dataset, tmp_path, steps=1, size="small", **tiny_options)
    options = tiny_options | {"backbone": None, "weights": None}
    settings = synth.train(toy_dataset, tmp_path, steps=2, **options).history.settings
    assert (settings.size, settings.backbone) == ("small", "test_resnet")


@pytest.mark.slow
def test_train_after_kill_resumes(toy_dataset, tmp_path):
    options = ["--model", "robonet-rt", "--input", "96x64", "--batch", "2", "--steps", "200"]
    command = [sys.executable, "-m", "synth", "train", toy_dataset, "--out", tmp_path, *options]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (tmp_path / "checkpoint.safetensors").exists():
            time.sleep(0.02)
        process.kill()
    assert not (tmp_path / "model.onnx").exists()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Resuming from step" in output and "200 steps in" in output


@pytest.mark.slow
@pytest.mark.parametrize("size", SIZES)
def test_train_with_hub_weights_converges_quickly(size, toy_dataset, tmp_path):
    synth.train(toy_dataset, tmp_path, size=size, steps=40, input_wh=(96, 64), crop=64, batch=4)
    assert synth.evaluate(tmp_path, toy_dataset, report=False).map50 > 0.9


@pytest.mark.slow
def test_train_with_spawned_workers_succeeds(toy_dataset, tmp_path):
    script = (
        "import multiprocessing, sys, synth; multiprocessing.set_start_method('spawn');"
        "synth.train(*sys.argv[1:], model='robonet-rt', input_wh=(96, 64), steps=3, workers=1)"
    )
    subprocess.run([sys.executable, "-c", script, toy_dataset, tmp_path], check=True)
    assert Detector(tmp_path).class_names == NAMES


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms spawn their workers")
def test_train_in_script_without_main_guard_succeeds(toy_dataset, tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(
        "import sys, synth\n"
        "synth.train(*sys.argv[1:], model='robonet-rt', input_wh=(96, 64), steps=1, workers=1)\n"
    )
    subprocess.run([sys.executable, script_path, toy_dataset, tmp_path / "run"], check=True)
    assert Detector(tmp_path / "run").class_names == NAMES


def test_train_with_minutes_stops_at_time_limit(
    toy_dataset, tiny_options, tmp_path, skip_exports, monkeypatch
):
    clock, step = [0.0], training_api.Trainer.run_step

    def run_slow_step(*arguments):
        clock[0] += 10
        return step(*arguments)

    monkeypatch.setattr(training_api.Trainer, "run_step", run_slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    progress = RecordingProgress()
    assert (
        synth.train(
            toy_dataset, tmp_path, minutes=1, progress=progress, **tiny_options
        ).history.steps
        == 6
    )
    assert "Only 6 steps" in progress.text
    assert synth.train(toy_dataset, tmp_path, minutes=1.5, **tiny_options).history.steps == 9
    assert Budget(None, 10).compute_spent_fraction(0, 580, reserved_s=20) == 1


def test_train_out_of_memory_splits_batch(
    toy_dataset, tiny_options, tmp_path, skip_exports, monkeypatch
):
    sizes, predict, max_image_count = [], AnchorFreeDetector.predict, 1

    def predict_with_memory_limit(network, pixels, levels):
        if len(pixels) > max_image_count:
            raise torch.OutOfMemoryError
        if network.training:
            sizes.append(len(pixels))
        return predict(network, pixels, levels)

    monkeypatch.setattr(AnchorFreeDetector, "predict", predict_with_memory_limit)
    synth.train(toy_dataset, tmp_path / "fits", steps=2, **tiny_options)
    assert sizes == [1] * 8
    max_image_count = 0
    with pytest.raises(SynthError, match="minibatch of one image"):
        synth.train(toy_dataset, tmp_path / "none", steps=2, **tiny_options)


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_train_in_16_bits_has_finite_losses(
    precision, toy_dataset, tiny_options, tmp_path, skip_exports, monkeypatch
):
    monkeypatch.setattr(training_api, "select_precision", lambda _: precision)
    run = synth.train(toy_dataset, tmp_path, steps=12, **tiny_options | {"batch": 1})
    assert run.history.losses and all(
        0 < sum(point.parts.values()) < 100 for point in run.history.losses
    )


def test_train_into_used_directory_raises_and_changes_nothing(
    toy_dataset, tiny_options, tmp_path, skip_exports
):
    run = synth.train(toy_dataset, tmp_path / "run", steps=1, **tiny_options).folder
    before = read_contents(run)
    with pytest.raises(SynthError, match="contains a run with --seed 0"):
        synth.train(toy_dataset, run, steps=2, seed=1, **tiny_options)
    with pytest.raises(SynthError, match="contains a run with another dataset"):
        synth.train(write_toy_dataset(tmp_path / "other", train=5), run, steps=2, **tiny_options)
    assert read_contents(run) == before
    with pytest.raises(SynthError, match="contains no run to resume"):
        synth.train(toy_dataset, tmp_path / "other", steps=1, **tiny_options)
    with pytest.raises(SynthError, match="is an input of this command"):
        synth.train(toy_dataset, toy_dataset / "run", steps=1, **tiny_options)
    (run / "checkpoint.safetensors").write_bytes(before["checkpoint.safetensors"][:-9])
    with pytest.raises(SynthError, match="is corrupt"):
        synth.train(toy_dataset, run, steps=2, **tiny_options)


def test_train_with_flawed_dataset_reports_flaws(tiny_options, tmp_path, skip_exports):
    dataset = write_toy_dataset(tmp_path / "data", train=4, val=0, names=[*NAMES, "green cone"])
    (dataset / "images/train/1.png").write_bytes(b"not an image")
    (dataset / "labels/train/2.txt").unlink()
    run = synth.train(
        dataset,
        tmp_path / "run",
        steps=6,
        progress=(progress := RecordingProgress()),
        **tiny_options,
    )
    assert run.map50 is None and progress.text.count("1.png is not a readable image") == 1
    assert (
        "count as background: 2.png" in progress.text
        and "cannot be learnt: green cone" in progress.text
    )
    (dataset / "labels/train/3.txt").write_text("0 12 40 20 20")
    with pytest.raises(SynthError, match=r"3.txt, line 1: .*divide pixels"):
        synth.train(dataset, tmp_path / "refused", **tiny_options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "robonet"}, "Did you mean 'robonet-rt'"),
        ({"steps": 5, "minutes": 1}, "Pass only one"),
        ({"steps": 0}, "--steps is 0"),
        ({"minutes": float("nan")}, "--minutes is nan"),
        ({"model": "yolov5s", "size": "large"}, "for the default model"),
        ({"input_wh": (99999, 64)}, "--input has a side"),
        ({"crop": "none"}, "auto, whole or a side"),
        ({"batch": 0}, "--batch is 0"),
        ({"real_share": 0.5}, "requires --real"),
        ({"recipe": "strong"}, "not a recipe"),
        ({"weights": "nowhere"}, "contains no weights"),
        ({"paste": True}, "needs masks or polygons"),
        ({"workers": -1}, "--workers is -1"),
    ],
)
def test_train_with_invalid_option_raises_and_writes_nothing(
    arguments, message, toy_dataset, tmp_path
):
    with pytest.raises(SynthError, match=message):
        synth.train(toy_dataset, tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_train_without_extra_prints_install_command(toy_dataset):
    script = "import sys; sys.modules['timm'] = None; from synth.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "train", toy_dataset], capture_output=True
    )
    assert b"pip install" in result.stderr and b"[train]" in result.stderr
    assert b"Traceback" not in result.stderr


def test_train_with_smaller_budget_keeps_finished_run(
    toy_dataset, tiny_options, tmp_path, skip_exports
):
    before = read_contents(synth.train(toy_dataset, tmp_path, steps=3, **tiny_options).folder)
    synth.train(
        toy_dataset, tmp_path, steps=2, progress=(progress := RecordingProgress()), **tiny_options
    )
    assert "has completed its 3 steps" in progress.text and read_contents(tmp_path) == before


def test_evaluate_on_real_training_photos_warns(toy_dataset, tmp_path):
    real = write_toy_dataset(tmp_path / "real", train=3, val=2, sides=(10, 16))
    options = {"model": "robonet-rt", "input_wh": (96, 64), "batch": 2, "workers": 0}
    run = synth.train(toy_dataset, tmp_path / "run", steps=1, real=real, **options).folder
    assert synth.evaluate(run, real, report=False).trained_on == 0
    result = CliRunner().invoke(main, ["eval", str(run), str(real), "--split=all", "--no-report"])
    assert "trained on 3 of these 5 photos" in result.output


def test_select_validation_size_for_transformer_on_cpu_is_smaller():
    plain, pair = (
        AnchorFreeDetector(1, Backbone(name, "none", True, 64), 16, ImagePyramid(1, 64))
        for name in ("test_resnet", "test_resnet+test_vit")
    )

    def select_size(network, input_wh, device="cpu"):
        metadata = ModelMetadata(
            model="default", class_names=["part"], input_wh=input_wh, nms_iou=0.5
        )
        return select_validation_size(network, metadata, torch.device(device))

    assert [select_size(pair, size) for size in ((320, 256), (640, 480), (1920, 1088))] == [
        40,
        13,
        4,
    ]
    assert (select_size(plain, (1920, 1088)), select_size(pair, (1920, 1088), "cuda")) == (40, 200)
