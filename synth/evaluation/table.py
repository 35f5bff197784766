"""Formats an `Evaluation` for the terminal."""

from collections.abc import Iterator, Sequence

from synth.evaluation.api import Evaluation
from synth.evaluation.image_results import DetectionCounts

_MAX_LISTED_COUNT = 10
_MIN_INTERVAL_IMAGE_COUNT = 10  # the bootstrap interval of fewer images is far too narrow
_HEADINGS = ("Labels", "TP", "FP", "Precision", "Recall", "F1", "AP50", "AP50-95")


def _format_cells(counts: DetectionCounts, *average_precisions: float | None) -> list[str]:
    rates = counts.precision, counts.recall, counts.f1, *average_precisions
    count_cells = map(str, (counts.labels, counts.tp, counts.fp))
    return [*count_cells, *("-" if rate is None else f"{rate:.3f}" for rate in rates)]


def _format_table(result: Evaluation) -> Iterator[str]:
    rows = [["Class", *_HEADINGS]]
    rows += [
        [score.name, *_format_cells(score, score.ap50, score.ap50_95)] for score in result.classes
    ]
    rows.append(["all", *_format_cells(result, result.map50, result.map50_95)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:], strict=True)])


def _format_list(heading: str, entries: Sequence[object]) -> Iterator[str]:
    if entries:
        yield f"{heading}: {len(entries)}"
        yield from (f"  {entry}" for entry in entries[:_MAX_LISTED_COUNT])
    if len(entries) > _MAX_LISTED_COUNT:
        yield f"  and {len(entries) - _MAX_LISTED_COUNT} more, which --json lists"


def format_evaluation(result: Evaluation, skip_unlabelled: bool) -> Iterator[str]:
    """Yield the lines that `synth eval` prints."""
    heading = f"{result.dataset}, split {result.split}: {result.images} images"
    if result.split != "all" and result.images + len(result.unreadable) < result.dataset_images:
        heading += f" of {result.dataset_images} (--split all scores every one)"
    yield heading
    yield ""
    yield from _format_table(result)
    yield ""
    for name, score, (low, high) in (
        ("mAP50", result.map50, result.map50_interval),
        ("mAP50-95", result.map50_95, result.map50_95_interval),
    ):
        interval = f"95% interval {low:.3f} to {high:.3f}"
        if result.images < _MIN_INTERVAL_IMAGE_COUNT:
            interval = "too few images for an interval"
        yield f"{name:8} {score:.3f}  ({interval})"
    yield (
        f"Counts are at confidence {result.confidence:g}. F1 is best, {result.best_f1:.3f}, at "
        f"--confidence {result.best_confidence:g}."
    )
    if error_counts := [f"{kind} {count}" for kind, count in result.mistakes.items() if count]:
        yield f"Mistakes: {', '.join(error_counts)}"
    if result.renders:
        yield (
            f"This is a score on renders ({result.renders} of {result.images} images). Only real "
            "photos show how the detector does on your camera."
        )
    yield from result.warnings
    if not result.has_training_digests:
        yield (
            "The model has no digests of its training images, so eval cannot check whether it was "
            "trained on these. Evaluate on held-out images, or train it again."
        )
    if result.only_in_dataset:
        yield f"Not scored, as the detector lacks them: {', '.join(result.only_in_dataset)}"
    if result.only_in_model:
        yield f"Not scored, as the dataset lacks them: {', '.join(result.only_in_model)}"
    handling = (
        "left out" if skip_unlabelled else "scored as empty (--skip-unlabelled leaves them out)"
    )
    yield from _format_list(f"Images with no label file, {handling}", result.unlabelled)
    unreadable = [f"{image}: {reason}" for image, reason in result.unreadable.items()]
    yield from _format_list("Images that cannot be read, left out", unreadable)
    if result.folder:
        yield f"Curves, confusion matrix and worst mistakes: {result.folder}"
