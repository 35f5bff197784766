"""The commands `augment`, `export`, `check`, `report` and `photos`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import click

import synth
from synth.cli.common import exit_on_interrupt, run_with_progress
from synth.exporters import FORMATS, IMAGE_MODES

_MAX_WARNINGS_SHOWN = 10  # of each kind


@click.command()
@click.argument("dataset", type=Path)
@click.option("--out", type=Path, metavar="DIR", required=True, help="Output dataset directory.")
@click.option(
    "--copies",
    metavar="K",
    default=2,
    show_default=True,
    help="Augmented copies per training image.",
)
@click.option("--seed", metavar="S", default=0, help="Random seed. Default: 0.")
@click.option("--workers", type=int, metavar="N", help="Worker count. Default: one per core.")
@click.option(
    "--recipe",
    metavar="NAME|FILE",
    default="camera",
    show_default=True,
    help="Augmentation pipeline: camera, transfer, paper, or a file from albumentations.save.",
)
def augment(**arguments: Any) -> None:
    """Copy a YOLO dataset, adding augmented copies of its training images.

    Rerun the command to resume, or with a larger --copies to extend the dataset.
    """
    # Where torch is installed, Albumentations spends seconds importing it for this module alone.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("albumentations.pytorch", None)
    result = run_with_progress(synth.augment, **arguments)
    click.echo(
        f"{result.folder}: {result.originals} originals and {result.copies} copies, "
        f"{result.new_copies} of them new"
    )


@click.command()
@click.argument("dataset", type=Path)
@click.option(
    "--format",
    type=click.Choice(FORMATS, case_sensitive=False),
    required=True,
    help="Annotation format.",
)
@click.option("--out", type=Path, metavar="DIR", required=True, help="A new or empty directory.")
@click.option(
    "--images",
    type=click.Choice(IMAGE_MODES, case_sensitive=False),
    help="Copy the images (the default), hard-link them to save disk space, or convert them "
    "(the default for voc).",
)
@click.option("--scene", metavar="FILE", help="For bop: the dataset's scene file, if it has moved.")
def export(**arguments: Any) -> None:
    """Export a dataset as COCO, VOC, Darknet, BOP or a YOLO variant.

    DATASET is any YOLO dataset. yolo-seg and yolo-obb need masks or polygons; yolo-pose and bop
    need a rendered dataset.
    """
    with exit_on_interrupt("Stopped. Nothing was exported."):
        result = run_with_progress(synth.export, **arguments)
    click.echo(f"{result.folder}: {result.images} images, {result.labels} labels")


@click.command()
@click.argument("dataset", type=Path)
@click.option("--json", "as_json", is_flag=True, help="Print every finding as JSON.")
@click.pass_context
def check(ctx: click.Context, dataset: Path, as_json: bool) -> None:
    """Find corrupt images, invalid labels and leakage between splits.

    DATASET is any YOLO dataset directory, or its data.yaml. It is not modified. The exit status is
    1 if there is a problem, and 0 if there are only warnings.
    """
    from synth.dataset.label_rule import describe_unlabelled  # imports OpenCV, which is slow

    result = run_with_progress(synth.check, dataset=dataset)
    if as_json:
        content = vars(result) | {"ok": result.ok, "findings": [*map(vars, result.findings)]}
        click.echo(json.dumps(content, indent=1, default=str))
        ctx.exit(0 if result.ok else 1)
    warning_counts = Counter[str]()
    for warning in result.warnings:
        warning_counts[warning.kind] += 1
        if warning_counts[warning.kind] <= _MAX_WARNINGS_SHOWN:
            click.echo(click.format_filename(f"Warning, {warning.kind}: {warning.message}"))
    for kind, count in warning_counts.items():
        if count > _MAX_WARNINGS_SHOWN:
            click.echo(f"Warning, {kind}: {count - _MAX_WARNINGS_SHOWN} more, which --json lists.")
    for problem in result.problems:
        click.echo(click.format_filename(f"{problem.kind.capitalize()}: {problem.message}"))
    image_counts = ", ".join(f"{split} {count}" for split, count in result.images.items())
    problem_counts = Counter(problem.kind for problem in result.problems)
    click.echo(f"{dataset}: {result.labels} labels; images in {image_counts}")
    if result.unlabelled:
        click.echo(f"In view and unlabelled: {describe_unlabelled(result.unlabelled)}")
    if result.tiny_boxes or result.labels_on_black:
        click.echo(
            f"Tiny boxes: {result.tiny_boxes}; labels on black images: {result.labels_on_black}"
        )
    click.echo(
        "Problems: "
        + (", ".join(f"{kind} {count}" for kind, count in problem_counts.items()) or "none")
    )
    ctx.exit(0 if result.ok else 1)


@click.command()
@click.argument("dataset", type=Path)
@click.option("--out", type=Path, metavar="FILE", help="Output file. Default: DATASET-report.html.")
@click.option(
    "--real",
    type=Path,
    metavar="PHOTOS",
    help="Real photos, labelled or not, for a domain-gap comparison.",
)
def report(**arguments: Any) -> None:
    """Write an offline HTML report on a dataset.

    DATASET is any YOLO dataset. The report has a gallery, class balance, box sizes and positions,
    visibility and viewpoints. With --real, it also compares object size, colour and brightness,
    and suggests scene values that reduce each domain gap.
    """
    click.echo(f"Report: {run_with_progress(synth.report, **arguments)}")


@click.command()
@click.argument("source", nargs=-1, required=True)
@click.option("--out", type=Path, metavar="DIR", required=True, help="A new or empty directory.")
@click.option(
    "--every",
    type=float,
    metavar="S",
    help="Video sampling interval in seconds; 0 for every frame. Default: 0.5.",
)
@click.option(
    "--seconds",
    type=float,
    metavar="S",
    help="Maximum duration per video. Default: 60 for a live source.",
)
@click.option("--clusters", type=int, metavar="K", help="Number of k-means clusters. Default: 9.")
@click.option(
    "--threshold",
    type=float,
    metavar="R",
    help="Minimum perceptual-hash correlation of near-duplicates; lower keeps fewer photos. "
    "Default: 0.95.",
)
@click.option("--limit", type=int, metavar="N", help="Maximum photo count. Default: 200.")
@click.option(
    "--keep-small-changes/--drop-small-changes",
    default=True,
    help="Keep frames from a static camera that differ only in a small region. Default: keep.",
)
def photos(**arguments: Any) -> None:
    """Select a small, diverse set of photos from real footage.

    Each SOURCE is a video, a directory of photos and videos, a stream URL or a camera index.
    Ctrl-C ends a live recording early and keeps its frames.
    """
    set_arguments = {name: value for name, value in arguments.items() if value is not None}
    selection = run_with_progress(synth.select_photos, **set_arguments)
    for reason in selection.skipped:
        click.echo(f"Skipped {reason}.", err=True)
    outcomes = Counter(choice.outcome for choice in selection.choices)
    cluster_count = len({choice.cluster for choice in selection.choices})
    click.echo(
        f"{selection.folder}: kept {outcomes['kept']} of {outcomes.total()} images; "
        f"clusters: {cluster_count}; near-duplicates dropped: {outcomes['duplicate']}"
    )
    if excess_count := outcomes["over the limit"]:
        click.echo(f"{excess_count} more are distinct. Raise --limit to keep them too.")
