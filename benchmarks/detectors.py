"""Measure the detectors' size, accuracy on renders and inference speed."""

import argparse
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np

import synth
from benchmarks.common import Subcommands, print_header, print_row, time_call, time_synth
from synth.cli.progress import TerminalProgress
from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.dataset.yolo_format import format_data_yaml
from synth.detection.detector import Detector
from synth.imaging.image_io import read_pixels
from synth.models import MODELS, SIZES
from synth.utils.filesystem import write_atomically
from synth.utils.progress import Progress

TRAINING_SEED = 0
TEST_SEED = 1
WARM_UP_FRAME_COUNT = 3
TRAINING_COLUMNS = (
    *("Model", "Parameters", "MB at 16 bits", "GFLOPs at 640x640", "Steps", "Minutes"),
    *("Data wait", "mAP50", "Worst class", "mAP50-95", "Frames/s"),
)


def measure_model_size(settings) -> tuple[int, float]:
    """Return the parameter count and the GFLOPs at 640x640. A multiply-add counts as two."""
    # Imported here, because `detect` must be timed in a process without torch.
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from synth.training.api import build_network

    network = build_network(settings, np.ones((1, 2)), "none").eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 640, 640, 3))
    parameter_count = sum(parameter.numel() for parameter in network.parameters())
    return parameter_count, counter.get_total_flops() / 1e9


def time_inference(detector: Detector, dataset: Path, frame_count: int) -> list[float]:
    """Return the seconds of each of `frame_count` calls of `Detector.find`, after a warm-up."""
    images = [read_pixels(item.image_path) for item in open_yolo_dataset(dataset).items[:20]]
    frames = islice(cycle(images), WARM_UP_FRAME_COUNT + frame_count)
    return [time_call(detector.find, image) for image in frames][WARM_UP_FRAME_COUNT:]


def train_model(model: str, options: argparse.Namespace, progress: Progress) -> list[object]:
    """Train and score `model`, and return its cells for `TRAINING_COLUMNS`."""
    directory = options.output_directory
    budget = f"{options.steps}-steps" if options.steps else f"{options.minutes:g}-minutes"
    size = options.size if model == "default" else None
    run = synth.train(
        directory / "frames",
        directory / f"{size or model}-{budget}-crop-{options.crop}-{options.frames}-frames",
        model=model,
        size=size,
        steps=options.steps,
        minutes=options.minutes,
        crop=int(options.crop) if options.crop.isdecimal() else options.crop,
        input_wh=options.resolution,
        progress=progress,
    )
    score = synth.evaluate(run.folder, directory / "test", split="all", report=False)
    scored_classes = [entry for entry in score.classes if entry.ap50 is not None]
    worst_class = min(scored_classes, key=lambda entry: entry.ap50)
    parameter_count, gigaflops = measure_model_size(run.history.settings)
    detector = Detector(run.folder, "cpu", options.threads)
    return [
        size or model,
        f"{parameter_count:,}",
        f"{2e-6 * parameter_count:.1f}",
        f"{gigaflops:.1f}",
        run.history.steps,
        f"{run.history.seconds / 60:.1f}",
        f"{run.data_wait:.1%}",
        f"{score.map50:.1%}",
        f"{worst_class.ap50:.1%} {worst_class.name}",
        f"{score.map50_95:.1%}",
        f"{1 / median(time_inference(detector, directory / 'test', 60)):.1f}",
    ]


def compare_models(options: argparse.Namespace, _directory: Path) -> None:
    """Train each model on `scara_cell` with one budget, and score it on frames of another seed.

    OUTPUT caches the frames and the runs for later calls.
    """
    datasets = ("frames", options.frames, TRAINING_SEED), ("test", options.test_frames, TEST_SEED)
    with TerminalProgress() as progress:
        for name, frame_count, seed in datasets:
            dataset = options.output_directory / name
            # Skipping a complete dataset keeps it usable after the scene's defaults change.
            if len(list(dataset.glob("records/*/*.json"))) < frame_count:
                size_options = {"frames": frame_count, "resolution": options.resolution}
                synth.render("scara_cell", dataset, seed=seed, progress=progress, **size_options)
        rows = [train_model(model, options, progress) for model in options.models]
    print_header(*TRAINING_COLUMNS)
    for cells in rows:
        print_row(*cells)


def write_inputs(dataset_directory: Path, frame_count: int, photos: Path, video_path: Path) -> None:
    """Repeat a dataset's first images as a JPEG dataset and as a video of `frame_count` frames."""
    dataset = open_yolo_dataset(dataset_directory)
    items = dataset.items[:50]
    images = [cv2.imread(item.image_path) for item in items]
    jpegs = [cv2.imencode(".jpg", image)[1].tobytes() for image in images]
    write_atomically(photos / "data.yaml", format_data_yaml(dataset.class_names).encode())
    video = cv2.VideoWriter(video_path, cv2.VideoWriter.fourcc(*"mp4v"), 30, images[0].shape[1::-1])
    for index in range(frame_count):
        item_index = index % len(items)
        write_atomically(photos / f"images/val/{index:06d}.jpg", jpegs[item_index])
        write_atomically(photos / f"labels/val/{index:06d}.txt", items[item_index].read_label())
        video.write(images[index * len(items) // frame_count])
    video.release()


def measure_detection(options: argparse.Namespace, directory: Path) -> None:
    """Time `Detector.find`, `synth detect` and `synth eval` with RUN on the CPU."""
    photos = directory / "photos"
    video_path = directory / "video.mp4"
    write_inputs(options.dataset, options.frames, photos, video_path)
    detector = Detector(options.run, "cpu")
    print_header("Job", "Speed")
    mean_s = fmean(time_inference(detector, options.dataset, options.frames))
    print_row("Detector.find", f"{1 / mean_s:.1f} frames/s")
    for title, source, output_directory in (
        ("synth.detect, video", video_path, None),
        ("synth.detect, video with output", video_path, directory / "annotated"),
        ("synth.detect, JPEG photos", photos, None),
    ):
        duration_s = time_call(synth.detect, detector, source, out=output_directory)
        print_row(title, f"{options.frames / duration_s:.1f} frames/s")
    for title, arguments in (
        ("synth detect, one photo", ("detect", options.run, photos / "images/val/000000.jpg")),
        ("synth eval", ("eval", options.run, photos, "--out", directory / "report")),
    ):
        print_row(title, f"{time_synth(*arguments, '--device', 'cpu'):.2f} s")


def main() -> None:
    subcommands = Subcommands(__doc__)
    train_parser = subcommands.add("train", compare_models, frame_count=600, resolution=(960, 512))
    train_parser.add_argument("output_directory", type=Path, metavar="OUTPUT")
    budget = train_parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--minutes", type=float, help="per model")
    budget.add_argument("--steps", type=int)
    train_parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    train_parser.add_argument("--size", choices=SIZES, default="medium", help="of `default`")
    train_parser.add_argument("--crop", default="auto", help="the papers train with `whole`")
    train_parser.add_argument("--test-frames", type=int, default=400)
    train_parser.add_argument("--threads", type=int, default=2, help="for timing inference")
    detect_parser = subcommands.add("detect", measure_detection, frame_count=400)
    detect_parser.add_argument("run", type=Path, metavar="RUN")
    detect_parser.add_argument("dataset", type=Path, metavar="DATASET")
    subcommands.run()


if __name__ == "__main__":
    main()
