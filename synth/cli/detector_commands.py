"""The commands `train`, `eval` and `detect`."""

import re
import signal
from pathlib import Path
from typing import Any

import click

import synth
from synth.cli import common
from synth.cli.common import run_with_progress
from synth.models import MODELS, SIZES
from synth.utils.errors import format_command


def _parse_crop(ctx: click.Context, param: click.Parameter, text: str | None) -> int | str | None:
    return text and (int(text) if text.strip().isdecimal() else text.lower())


@click.command()
@click.argument("dataset", type=Path)
@click.option("--out", type=Path, metavar="RUN", help="Run directory. Default: runs/DATASET-MODEL.")
@click.option(
    "--model",
    type=click.Choice(MODELS, case_sensitive=False),
    default="default",
    help="Detector architecture.",
)
@click.option(
    "--minutes", type=float, metavar="M", help="Time budget. Default: 30 on a CPU, 10 on a GPU."
)
@click.option("--steps", type=int, metavar="N", help="Optimiser step count, instead of --minutes.")
@click.option("--real", type=Path, metavar="DIR", help="A YOLO dataset of real photos to mix in.")
@click.option(
    "--real-share",
    type=float,
    metavar="S",
    help="Fraction of real photos in a batch. Default: 0.2.",
)
@click.option(
    "--size",
    type=click.Choice(SIZES, case_sensitive=False),
    help="Size of the default model; small has much faster inference. Default: medium on a "
    "CPU, large on a GPU.",
)
@click.option(
    "--backbone", metavar="NAME", help="A timm model, or a pair, instead of the backbone of --size."
)
@click.option(
    "--weights",
    metavar="DIR|none",
    help="Directory with NAME/model.safetensors for each backbone model, instead of a download.",
)
@click.option(
    "--input",
    "input_wh",
    metavar="WxH",
    callback=common.parse_size_option,
    help="Network input size. Default: chosen from the dataset's box sizes.",
)
@click.option(
    "--crop",
    metavar="auto|whole|SIDE",
    callback=_parse_crop,
    help="Train on crops around objects (as the default model does) or on full frames (as the "
    "others do).",
)
@click.option("--batch", type=int, metavar="N", help="Batch size.")
@click.option(
    "--recipe", metavar="NAME|FILE", help="Augmentation pipeline, as for `synth augment`."
)
@click.option(
    "--paste/--no-paste",
    default=None,
    help="Copy-paste augmentation. On for the default model, unless the scene fixes the "
    "positions of classes.",
)
@click.option("--seed", type=int, default=0, metavar="S", help="Random seed. Default: 0.")
@common.device_option
@click.option("--workers", type=int, metavar="N", help="Data loader process count.")
def train(**arguments: Any) -> None:
    """Train a detector, and export it as RUN/model.onnx.

    DATASET is any YOLO dataset. Rerun the command to resume an interrupted run.
    """
    with common.exit_on_interrupt("Stopped. The same command resumes the run."):
        run = run_with_progress(synth.train, **arguments)
    click.echo(
        f"{run.model}: {run.history.steps} steps in {run.history.seconds / 60:.1f} minutes, "
        f"{run.data_wait:.0%} of the time waiting for data"
    )
    click.echo(f"Score it on real photos: {format_command('synth', 'eval', run.folder, 'PHOTOS')}")


def _parse_class_mapping(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(
                f"got '{text}'; expected two names, such as 'red block=red_cube'."
            )
    return dict(text.rsplit("=", 1) for text in texts)


@click.command("eval")
@click.argument("run")
@click.argument("dataset", type=Path)
@click.option(
    "--split",
    type=click.Choice(["train", "val", "test", "all"], case_sensitive=False),
    help="Split to evaluate. Default: test, else val, else all.",
)
@click.option(
    "--confidence",
    type=float,
    metavar="C",
    help="Confidence threshold for TP and FP counts. Default: the model's calibrated threshold.",
)
@click.option(
    "--rename",
    multiple=True,
    metavar="THEIRS=OURS",
    callback=_parse_class_mapping,
    help="Map a dataset class to a detector class. Repeatable.",
)
@click.option("--skip-unlabelled", is_flag=True, help="Skip images that have no label file.")
@click.option("--out", type=Path, metavar="DIR", help="Report directory. Default: under RUN/eval.")
@click.option("--report/--no-report", default=True, help="Write metrics and plots to files.")
@common.device_option
@click.option("--json", "as_json", is_flag=True, help="Print all metrics as JSON.")
def evaluate(as_json: bool, **arguments: Any) -> None:
    """Evaluate a trained detector on labelled images.

    RUN is the run directory that `synth train` wrote, or its ONNX file. DATASET is any YOLO
    dataset directory, or its data.yaml. Classes are matched by name.
    """
    from synth.evaluation.table import format_evaluation

    with common.exit_on_interrupt("Stopped before the end."):
        result = run_with_progress(synth.evaluate, **arguments)
    lines = (
        [result.to_json()] if as_json else format_evaluation(result, arguments["skip_unlabelled"])
    )
    click.echo(click.format_filename("\n".join(lines)))


def _parse_plane(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in re.findall(r"[^\s,]+", text)]
    except ValueError:
        raise click.BadParameter(
            f"got '{text}'; expected a height in metres, such as 0.8, or a,b,c,d."
        ) from None


def _parse_output_kinds(
    ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]
) -> list[str]:
    return re.findall(r"[^\s,]+", ",".join(texts).lower())


class _SourceType(click.types.StringParamType):
    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv]  # splitting a password at spaces would reveal its parts in an error


@click.command()
@click.argument("run")
@click.argument("source", type=_SourceType(), nargs=-1, required=True, envvar="SYNTH_SOURCE")
@click.option("--out", type=Path, metavar="DIR", help="A new or empty directory for the results.")
@click.option(
    "--save",
    multiple=True,
    metavar="OUTPUTS",
    callback=_parse_output_kinds,
    help="Outputs to write: any of drawn,yolo,jsonl. Default: drawn,jsonl.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON line per frame.")
@click.option(
    "--confidence",
    type=float,
    metavar="C",
    help="Confidence threshold. Default: the model's calibrated threshold.",
)
@click.option(
    "--every", type=float, default=0, metavar="S", help="Video sampling interval in seconds."
)
@click.option("--seconds", type=float, metavar="S", help="Maximum duration per video or camera.")
@click.option("--events", is_flag=True, help="Report when each class appears and disappears.")
@click.option(
    "--hold", type=float, metavar="S", help="Event debounce time in seconds. Default: 0.5."
)
@click.option("--camera", type=Path, metavar="FILE", help="A calibration file, for 3D positions.")
@click.option("--depth", type=Path, metavar="PATH", help="A depth image, or a directory of them.")
@click.option(
    "--depth-step", type=float, metavar="M", help="Depth scale in metres per unit. Default: 0.001."
)
@click.option(
    "--plane",
    metavar="Z",
    callback=_parse_plane,
    help="Work plane, used where there is no depth: its height in metres, or coefficients a,b,c,d.",
)
@common.device_option
@click.option("--threads", type=int, metavar="N", help="Inference threads. Default: one per core.")
def detect(as_json: bool, **arguments: Any) -> None:
    """Detect objects in photos, video or a live camera.

    RUN is the run directory that `synth train` wrote, or its ONNX file. Each SOURCE is a photo, a
    video, a directory of them, a camera index or a stream URL. To keep a password out of the shell
    history, set the URL in the variable SYNTH_SOURCE. Ctrl-C ends a live source.
    """
    from synth.cli.formatting import DetectionPrinter

    # A service is stopped by SIGTERM, and its video must still be closed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with (
            common.exit_on_interrupt("Stopped before the end."),
            DetectionPrinter(as_json, arguments["events"]) as printer,
        ):
            summary = synth.detect(**arguments, listener=printer.print_result, progress=printer)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    printer.print_summary(summary)
