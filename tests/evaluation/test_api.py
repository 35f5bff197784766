import json

import numpy as np
import pytest
from PIL import ExifTags, Image

import synth
from synth import SynthError
from tests.detection.colour_finder import (
    BLUE,
    GREEN,
    RED,
    command,
    picture,
    write_dataset,
    write_run,
)

A, B, C = (10, 10, 40, 40), (100, 20, 120, 50), (180, 120, 210, 150)
PERFECT = [(RED, A), (GREEN, B)]


def evaluate_without_report(run, dataset, **options):
    return synth.evaluate(run, dataset, report=False, **options)


def test_eval_each_error_kind_is_counted_printed_and_plotted(run, tmp_path):
    images = {
        "val/right": (PERFECT, PERFECT),
        "val/false": ([(RED, A, 0.8)], []),
        "val/missed": ([(GREEN, C, 0.2)], [(GREEN, C)]),
        "val/wrong": ([(BLUE, A, 0.6)], [(RED, A)]),
        "val/misplaced": ([(RED, C, 0.6)], [(RED, (180, 120, 240, 180))]),
        "train/unscored": ([(RED, A)], []),
    }
    dataset = write_dataset(tmp_path / "real", images)
    result = json.loads(command("eval", run, dataset, "--json").stdout)
    assert (result["images"], result["on_renders"]) == (5, False)
    assert [result[key] for key in ("tp", "fp", "fn")] == [2, 3, 3]
    assert [result[key] for key in ("precision", "recall", "f1")] == pytest.approx([0.4] * 3)
    assert [
        (class_score["name"], class_score["tp"], class_score["fp"])
        for class_score in result["classes"]
    ] == [
        ("red", 1, 2),
        ("green", 1, 0),
        ("blue", 0, 1),
    ]
    # Red reaches a third of its labels; green's low score counts for AP; blue has no label.
    assert [class_score["ap50"] for class_score in result["classes"]] == pytest.approx(
        [34 / 101, 1, None]
    )
    assert result["map50"] == pytest.approx((34 / 101 + 1) / 2)
    assert result["map50_interval"][0] < result["map50"] < result["map50_interval"][1]
    assert result["confusion"] == [[1, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [2, 0, 0, 0]]
    assert result["mistakes"] == {
        "missed": 1,
        "wrong class": 1,
        "misplaced": 1,
        "duplicate": 0,
        "false": 1,
    }
    assert result["best_f1"] == pytest.approx(4 / 7) and result["best_confidence"] > 0.8

    report = run / "eval" / "real-val"
    assert json.loads((report / "metrics.json").read_text()) == result
    for name in ("curves.png", "confusion.png", "mistakes.jpg"):
        assert np.asarray(Image.open(report / name)).std() > 10
    text = command("eval", run, dataset, "--no-report").stdout
    assert ["red", "3", "1", "2", "0.333", "0.333", "0.333", "0.337", "0.337"] in [
        line.split() for line in text.splitlines()
    ]
    assert "5 images of 6" in text and "renders" not in text
    assert "too few images for an interval" in text


def test_evaluate_matches_classes_by_name_in_any_order_and_spelling(tmp_path):
    run = write_run(tmp_path / "run", ["red_cube", "grün", "blue"])
    images = {"val/a": ([*PERFECT, (BLUE, C)], [(2, A), (0, B), (1, (60, 100, 90, 130))])}
    result = evaluate_without_report(
        run, write_dataset(tmp_path / "data", images, ["GRÜN", "cable", "Red Cube"])
    )
    assert (result.map50_95, result.tp, result.fp, result.fn) == (pytest.approx(1), 2, 0, 0)
    assert (result.only_in_dataset, result.only_in_model) == (["cable"], ["blue"])


def test_evaluate_best_f1_with_unshared_class_equals_f1_at_best_confidence(run, tmp_path):
    images = {"val/a": ([], [(RED, A)]), "val/b": ([(RED, A)], [(RED, A)])}
    dataset = write_dataset(tmp_path / "data", images, ["red"])
    purple = picture((BLUE, A)) | picture((RED, A, 0.8))
    Image.fromarray(purple).save(dataset / "images/val/a.png")
    result = evaluate_without_report(run, dataset)
    assert result.best_f1 == pytest.approx(2 / 3)
    assert evaluate_without_report(
        run, dataset, confidence=result.best_confidence
    ).f1 == pytest.approx(2 / 3)


def test_evaluate_unrelated_class_names_raises_unless_renamed(run, tmp_path):
    dataset = write_dataset(tmp_path / "data", {"val/a": (PERFECT, PERFECT)}, ["rot", "gruen"])
    assert "--rename 'rot=red'" in command("eval", run, dataset).stderr
    assert "Did you mean 'red'" in command("eval", run, dataset, "--rename", "rot=redd").stderr
    assert evaluate_without_report(run, dataset, rename={"rot": "red", "Gruen": "green"}).tp == 2


def test_eval_lists_unlabelled_and_unreadable_images(run, tmp_path):
    images = {"val/a": (PERFECT, PERFECT), "val/bare": (PERFECT, None), "val/cut": ([], PERFECT)}
    dataset = write_dataset(tmp_path / "data", images)
    truncated_path = dataset / "images/val/cut.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:100])
    text = command("eval", run, dataset, "--no-report").stdout
    assert "no label file, scored as empty" in text and "bare.png" in text and "cut.png" in text
    assert (
        evaluate_without_report(run, dataset).fp,
        evaluate_without_report(run, dataset, skip_unlabelled=True).fp,
    ) == (2, 0)


def test_evaluate_by_default_uses_held_out_split(run, tmp_path):
    images = {"train/a": (PERFECT, PERFECT), "train/b": (PERFECT, PERFECT)}
    dataset = write_dataset(tmp_path / "data", images)
    assert (
        evaluate_without_report(run, dataset).split,
        evaluate_without_report(run, dataset).images,
    ) == ("all", 2)
    write_dataset(dataset, {"val/c": (PERFECT, PERFECT)})
    assert (
        evaluate_without_report(run, dataset).images,
        evaluate_without_report(run, dataset, split="all").images,
    ) == (1, 3)
    with pytest.raises(SynthError, match="no split 'test'"):
        evaluate_without_report(run, dataset, split="test")
    (dataset / "data.yaml").write_text(
        "train: images/train\nval: images/train\nnames: [red, green]"
    )
    assert evaluate_without_report(run, dataset, split="val").images == 2


def test_evaluate_large_exif_rotated_photo_uses_upright_pixels(run, tmp_path):
    dataset = write_dataset(tmp_path / "data", {"val/a": ([], PERFECT)})
    (dataset / "images/val/a.png").unlink()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = Image.fromarray(picture(*PERFECT)).resize((1024, 768), Image.Resampling.NEAREST)
    upright.rotate(90, expand=True).save(dataset / "images/val/a.jpg", exif=exif, subsampling=0)
    assert evaluate_without_report(run, dataset).map50 == pytest.approx(1)


def test_eval_on_renders_prints_notice(tmp_path, scara_dataset):
    run = write_run(tmp_path / "run", ["red_cube", "green_cube", "blue_cube"], (320, 192))
    text = command("eval", run, scara_dataset, "--split", "all", "--no-report").stdout
    assert "score on renders (10 of 10 images)" in text


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "has a label file"), ([], "have no label of"), ([(7, A)], "line 1: class 7")],
)
def test_evaluate_without_usable_labels_names_cause(run, tmp_path, labels, message):
    with pytest.raises(SynthError, match=message):
        evaluate_without_report(run, write_dataset(tmp_path / "data", {"val/a": (PERFECT, labels)}))


@pytest.mark.parametrize("relative_path", ["images/val", "images/val/report"])
def test_evaluate_output_in_image_directory_raises(run, tmp_path, relative_path):
    dataset = write_dataset(tmp_path / "data", {"val/a": (PERFECT, PERFECT)})
    before = set(dataset.rglob("*"))
    with pytest.raises(SynthError, match="is an input of this command"):
        synth.evaluate(run, dataset, out=dataset / relative_path)
    assert set(dataset.rglob("*")) == before
    assert synth.evaluate(run, dataset, out=dataset / "report").folder.is_dir()


def test_evaluate_report_replaces_only_an_earlier_report(tmp_path):
    names = ["$\\red$", "_green", "青"]
    run, out = write_run(tmp_path / "run", names), tmp_path / "out"
    dataset = write_dataset(tmp_path / "data", {"val/a": (PERFECT, PERFECT)}, names)
    out.mkdir()
    (out / "metrics.json").write_text("mine")
    with pytest.raises(SynthError, match="not from `synth eval`"):
        synth.evaluate(run, dataset, out=out)
    assert (out / "metrics.json").read_text() == "mine"
    (out / "metrics.json").write_text(evaluate_without_report(run, dataset).to_json())
    (out / "mistakes.jpg").write_text("stale")
    synth.evaluate(run, dataset, out=out)
    assert {file.name for file in out.glob("[!.]*")} == {
        "metrics.json",
        "curves.png",
        "confusion.png",
    }


@pytest.mark.parametrize(("digests", "expected_count"), [([], 1), (["0123456789ab"], 0)])
def test_eval_without_training_digests_prints_one_notice(run, tmp_path, digests, expected_count):
    metadata = synth.Detector(run).metadata.model_copy(update={"training_digests": digests})
    run = write_run(tmp_path / "model", metadata=metadata.to_onnx_properties())
    dataset = write_dataset(tmp_path / "data", {"val/a": (PERFECT, PERFECT)})
    output = command("eval", run, dataset, "--no-report").output
    assert output.count("no digests of its training images") == expected_count
