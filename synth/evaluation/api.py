"""`synth.evaluate`: evaluates a trained detector on a YOLO dataset."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from synth.dataset.manifest import MANIFEST_FILE_NAME, SOURCE_MANIFEST_FILE_NAME
from synth.dataset.yolo_dataset import DatasetItem, YoloDataset, open_yolo_dataset
from synth.detection.arguments import check_paths, make_relative_like, require_path
from synth.detection.detector import Detector
from synth.detection.fingerprints import count_training_images
from synth.detection.prelabels import is_unedited, matches_predictions, read_prelabels
from synth.evaluation.image_results import (
    CONFIDENCE_THRESHOLDS,
    DetectionCounts,
    ImageResult,
    choose_split,
    compute_confidence_curves,
    compute_confusion_matrix,
    compute_detection_counts,
    evaluate_image,
    map_class_ids,
)
from synth.evaluation.metrics import ERROR_KINDS, BootstrapEstimator, compute_average_precision
from synth.imaging.image_io import ImageReadError
from synth.utils.disk_space import report_full_disk
from synth.utils.errors import SynthError
from synth.utils.filesystem import lock_directory, write_atomically
from synth.utils.output_paths import validate_output_directory
from synth.utils.progress import NULL_PROGRESS, Progress

_METRICS_FILE_NAME = "metrics.json"
_CURVES_FILE_NAME = "curves.png"
_CONFUSION_FILE_NAME = "confusion.png"
_GALLERY_FILE_NAME = "mistakes.jpg"
_REPORT_FILE_NAMES = (
    _METRICS_FILE_NAME,
    _CURVES_FILE_NAME,
    _CONFUSION_FILE_NAME,
    _GALLERY_FILE_NAME,
)
_FORMAT_NAME = "synth eval"
_FULL_DISK_HINT = "Free some space and run the same command again, or add --no-report."


@dataclass(frozen=True)
class ClassScore(DetectionCounts):
    name: str
    ap50: float | None  # None for a class with no label
    ap50_95: float | None


@dataclass(frozen=True)
class Evaluation(DetectionCounts):
    """The result of `synth.evaluate`. Its field names are the keys of `metrics.json`.

    Scores are from 0 to 1. Counts, precision, recall and F1 are at `confidence` and IoU 0.5.
    """

    map50: float
    map50_95: float
    map50_interval: tuple[float, float]  # 95%, from a bootstrap over the images
    map50_95_interval: tuple[float, float]
    confidence: float
    best_confidence: float  # the threshold with the best F1 on these images
    best_f1: float
    classes: list[ClassScore]
    confusion: list[list[int]]  # [true][predicted]: `classes`, then background
    mistakes: dict[str, int]
    model: Path
    dataset: Path
    split: str
    images: int
    dataset_images: int  # in every split
    renders: int  # of `images`
    trained_on: int  # of `images`: the detector's training images, or augmented copies of them
    has_training_digests: bool  # False for an earlier release's model: `trained_on` may be too low
    prelabelled: int  # of `images`: their labels are uncorrected output of `synth detect`
    unlabelled: list[Path]  # images that lack a label file
    unreadable: dict[str, str]  # each skipped image's read error
    only_in_dataset: list[str]  # classes that were not evaluated
    only_in_model: list[str]
    folder: Path | None  # of the report

    @property
    def warnings(self) -> list[str]:
        """The reasons why the scores overstate the accuracy on new images."""
        warnings = []
        if self.trained_on:
            warnings.append(
                f"The detector was trained on {self.trained_on} of these {self.images} "
                f"{'images' if self.renders else 'photos'}, so the score is too high. Score it on "
                "others."
            )
        if self.prelabelled:
            warnings.append(
                f"The labels of {self.prelabelled} of these {self.images} images are uncorrected "
                "pre-labels from `synth detect`, so the score is too high. Correct them first."
            )
        return warnings

    def to_json(self) -> str:
        header = {"format": _FORMAT_NAME, "format_version": 1, "on_renders": self.renders > 0}
        return json.dumps(
            header | {"warnings": self.warnings} | asdict(self), indent=1, default=str
        )


def _create_report_directory(directory: Path, dataset: YoloDataset) -> None:
    """Create `directory`. Raises `SynthError` if the report would replace anything but a report."""

    def find_conflict() -> str | None:
        existing_names = [name for name in _REPORT_FILE_NAMES if (directory / name).exists()]
        is_report = (
            _METRICS_FILE_NAME in existing_names
            and f'"{_FORMAT_NAME}"'.encode() in (directory / _METRICS_FILE_NAME).read_bytes()
        )
        if existing_names and not is_report:
            return f"holds {existing_names[0]}, which is not from `synth eval`"
        return None

    validate_output_directory(
        directory, {item.image_path.parent for item in dataset.items}, find_conflict
    )
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SynthError(
            f"{directory}: {error.strerror}. Choose another --out, or --no-report."
        ) from None


def _evaluate_images(
    items: Sequence[DatasetItem],
    dataset: YoloDataset,
    model_ids: Sequence[int | None],
    detector: Detector,
    confidence: float,
    progress: Progress,
) -> tuple[list[ImageResult], dict[Path, str]]:
    """Return the results of the readable images, and the read error of each other one."""
    reasons: dict[Path, str] = {}

    def evaluate_item(worker_detector: Detector, item: DatasetItem) -> ImageResult | None:
        try:
            return evaluate_image(item, dataset, model_ids, worker_detector, confidence)
        except ImageReadError as error:
            reasons[item.image_path] = error.reason
            return None

    results = []
    unreadable = {}  # in the order of `items`, unlike `reasons`
    progress.start("Scoring", len(items), "images")
    for item, result in zip(items, detector.map(evaluate_item, items), strict=True):
        if result is None:
            unreadable[item.image_path] = reasons[item.image_path]
        else:
            results.append(result)
        progress.advance()
    if not results:
        path, reason = next(iter(unreadable.items()))
        raise SynthError(f"No image can be read. The first is {path}: {reason}.")
    if not any(len(result.truth) for result in results):
        raise SynthError(
            f"The evaluated images of {dataset.root} have no label of the detector's classes "
            f"({', '.join(detector.class_names)}). Try --split all, or --rename."
        )
    return results, unreadable


def _count_prelabelled(results: Sequence[ImageResult], dataset_root: Path) -> int:
    prelabels = read_prelabels(dataset_root)

    def is_prelabelled(result: ImageResult) -> bool:
        prelabel = prelabels.get(result.item.image_path.stem)
        if prelabel is not None:
            return is_unedited(result.file_labels, prelabel)
        return not result.is_render and matches_predictions(result.truth, result.reportable)

    return sum(map(is_prelabelled, results))


def _nan_to_none(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def evaluate(
    run: str | Path | Detector,
    dataset: str | Path,
    *,
    split: str | None = None,
    confidence: float | None = None,
    rename: Mapping[str, str] | None = None,
    skip_unlabelled: bool = False,
    report: bool = True,
    out: str | Path | None = None,
    device: str = "auto",
    progress: Progress = NULL_PROGRESS,
) -> Evaluation:
    """Evaluate a detector on any YOLO dataset, matching classes by name.

    Args:
        run: A training run's directory, its ONNX file, or a `Detector`.
        dataset: A labelled YOLO dataset.
        split: "train", "val", "test" or "all". The default is the first of test, val and all
            that has labels.
        confidence: The threshold for the counts. The default is the model's own.
        rename: Maps a dataset's class name to the detector's.
        skip_unlabelled: Whether to skip images with no label file, or evaluate them as empty.
        report: Whether to write the metrics, curves, confusion matrix and error gallery.
        out: The report's directory. The default is under `eval` in the run's directory.
        device: The inference device, unless `run` is a `Detector`.
        progress: Receives progress updates and messages.
    """
    require_path("dataset", dataset)
    check_paths(out=out)
    if not isinstance(rename, Mapping | None):
        raise SynthError(f"`rename` has type {type(rename).__name__}; expected a dict of names.")
    detector = run if isinstance(run, Detector) else Detector(run, device)
    class_names = detector.class_names
    confidence = detector.resolve_threshold(confidence)
    source = open_yolo_dataset(dataset)
    split, items = choose_split(source, split)
    unlabelled = [item.image_path for item in items if not item.label_path.is_file()]
    if len(unlabelled) == len(items):
        raise SynthError(
            f"No image in {dataset} ({split}) has a label file, such as "
            f"{items[0].label_path}. Evaluation needs YOLO labels; `synth detect` does not."
        )
    if skip_unlabelled:
        items = [item for item in items if item.label_path.is_file()]
    model_ids = map_class_ids(source.class_names, class_names, rename or {})
    out = Path(out or detector.file.parent / "eval" / f"{source.root.name}-{split}")
    if report:
        from synth.evaluation import plots  # matplotlib is slow to load

        _create_report_directory(out, source)

    results, unreadable = _evaluate_images(items, source, model_ids, detector, confidence, progress)
    truths = [result.truth for result in results]
    candidates = [result.candidates for result in results]
    scores = compute_average_precision(truths, candidates, len(class_names))
    map50_interval, map50_95_interval = BootstrapEstimator(truths, candidates).compute_intervals()
    shared_ids = sorted({class_id for class_id in model_ids if class_id is not None})
    matrix = compute_confusion_matrix(results, len(class_names))[
        np.ix_([*shared_ids, -1], [*shared_ids, -1])
    ]
    counts = np.array([matrix.sum(axis=1), matrix.sum(axis=0), matrix.diagonal()]).T[:-1]
    classes = [
        ClassScore(
            **asdict(compute_detection_counts(*class_counts)),
            name=class_names[class_id],
            ap50=_nan_to_none(scores.ap50[class_id]),
            ap50_95=_nan_to_none(scores.ap50_95[class_id]),
        )
        for class_id, class_counts in zip(shared_ids, counts.tolist(), strict=True)
    ]
    curves = compute_confidence_curves(truths, [result.reportable for result in results])
    best_indices = np.flatnonzero(curves[2] == curves[2].max())
    kind_counts = Counter(outcome.kind for result in results for outcome in result.outcomes)
    render_count = sum(result.is_render for result in results)
    manifest_names = MANIFEST_FILE_NAME, SOURCE_MANIFEST_FILE_NAME
    if not render_count and any((source.root / name).is_file() for name in manifest_names):
        render_count = len(results)
    training_digests = {*detector.metadata.training_digests, *detector.metadata.real_photos}
    evaluation = Evaluation(
        **asdict(compute_detection_counts(*counts.sum(axis=0).tolist())),
        map50=scores.map50,
        map50_95=scores.map50_95,
        map50_interval=map50_interval,
        map50_95_interval=map50_95_interval,
        confidence=confidence,
        best_confidence=float(CONFIDENCE_THRESHOLDS[best_indices[len(best_indices) // 2]]),
        best_f1=float(curves[2].max()),
        classes=classes,
        confusion=matrix.tolist(),
        mistakes={image_noun: kind_counts[image_noun] for image_noun in ERROR_KINDS},
        model=detector.file,
        dataset=make_relative_like(source.root, dataset),
        split=split,
        images=len(results),
        dataset_images=len(source.items),
        renders=render_count,
        trained_on=count_training_images(
            source, [result.item for result in results], training_digests
        ),
        has_training_digests=bool(detector.metadata.training_digests),
        prelabelled=_count_prelabelled(results, source.root),
        unlabelled=[make_relative_like(path, dataset) for path in unlabelled],
        unreadable={
            str(make_relative_like(path, dataset)): reason for path, reason in unreadable.items()
        },
        only_in_dataset=[
            name
            for name, model_id in zip(source.class_names, model_ids, strict=True)
            if model_id is None
        ],
        only_in_model=[
            name for class_id, name in enumerate(class_names) if class_id not in shared_ids
        ],
        folder=out if report else None,
    )
    if report:
        image_noun = "images (renders, not real photos)" if evaluation.renders else "images"
        title = (
            f"{detector.metadata.model} on {source.root.name}, {split}: {len(results)} {image_noun}"
        )
        title = "\n".join([title, *evaluation.warnings])
        with report_full_disk(out, _FULL_DISK_HINT), lock_directory(out):
            # First, since it marks the other files as a report that may be replaced.
            write_atomically(out / _METRICS_FILE_NAME, evaluation.to_json().encode())
            plots.save_curves(
                out / _CURVES_FILE_NAME, title, class_names, scores, curves, confidence
            )
            plots.save_confusion_matrix(
                out / _CONFUSION_FILE_NAME, title, [score.name for score in classes], matrix
            )
            plots.save_error_gallery(out / _GALLERY_FILE_NAME, results, class_names)
    return evaluation
