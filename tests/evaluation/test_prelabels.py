import json
import shutil
from pathlib import Path

import pytest

import synth
from synth.dataset.yolo_format import format_box_labels
from synth.evaluation import plots
from tests.detection.colour_finder import BLUE, RED, SIZE, command, save_picture, write_dataset

A, B = (16, 32, 48, 64), (128, 96, 160, 128)


@pytest.fixture
def prelabels(run, tmp_path):
    for name in "ab":
        save_picture(tmp_path / f"photos/{name}.png", (RED, A), (BLUE, B))
    synth.detect(run, tmp_path / "photos", out=tmp_path / "saved", save=["yolo"])
    return (tmp_path / "saved").rename(tmp_path / "moved")


def test_eval_on_uncorrected_prelabels_warns_in_text_json_and_charts(run, prelabels, monkeypatch):
    titles = []
    for name in ("save_curves", "save_confusion_matrix"):
        monkeypatch.setattr(plots, name, lambda _, title, *__: titles.append(title))
    text = command("eval", run, prelabels).stdout
    metrics = json.loads((run / "eval/moved-all/metrics.json").read_bytes())
    [warning] = metrics["warnings"]
    assert (metrics["f1"], metrics["prelabelled"]) == (1, 2)
    assert "2 of these 2 images are uncorrected" in warning
    assert [warning in output for output in (text, *titles)] == [True] * 3


@pytest.mark.parametrize(
    ("labels", "expected_count"),
    [
        ([(BLUE, B), (RED, (16.4, 32, 48, 63.6))], 2),  # saved again by a labelling tool
        ([(RED, (12, 32, 48, 64)), (BLUE, B)], 1),
        ([(RED, A), (RED, B)], 1),
        ([(RED, A)], 1),
        ([(RED, A), (BLUE, B), (RED, (0, 0, 9, 9))], 1),
    ],
)
def test_evaluate_after_label_edit_counts_only_unchanged(run, prelabels, labels, expected_count):
    (prelabels / "labels/a.txt").write_text(format_box_labels(labels, SIZE))
    assert synth.evaluate(run, prelabels, report=False).prelabelled == expected_count


def test_evaluate_with_exact_independent_labels_does_not_warn(run, tmp_path):
    dataset = write_dataset(tmp_path / "data", {"val/a": ([(RED, A)], [(RED, A)])})
    assert synth.evaluate(run, dataset, report=False).warnings == []


def test_evaluate_without_prelabel_file_recognises_own_output(tmp_path):
    archive = Path(__file__).parents[1] / "training/format_1_default.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    run, toys, saved = tmp_path / "run", tmp_path / "toys", tmp_path / "saved"
    synth.detect(run, toys, out=saved, save=["yolo"], confidence=0.35)
    (saved / "prelabels.jsonl").unlink()
    assert synth.evaluate(run, saved, report=False).prelabelled == 10
    assert synth.evaluate(run, toys, split="all", report=False).prelabelled == 0
