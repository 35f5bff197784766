"""Score a detector on real photos after `synth init`, `render` and `train` on CAD files alone.

PHOTOS is a YOLO dataset with one model per class in `models/`, in millimetres unless the file
declares a unit. The sets lmo, atwork and phoxi are recognised by their models, and get their
published working distance; lmo also gets its camera. A set without models gets a cube, a cylinder
and a sphere. OUTPUT must not exist. No photo is read before `synth eval`.
"""

import json
import subprocess
import sys
import time

from benchmarks.common import (
    SYNTH_COMMAND,
    create_parser,
    format_resolution,
    run_command,
    time_call,
)
from benchmarks.photo_sets import add_photo_arguments, write_scene, write_subset

EVALUATION_MINUTES = 0.4


def run_stage(name: str, *arguments: object) -> None:
    """Run a `synth` command with its progress shown, and print its duration."""
    command = [*SYNTH_COMMAND, name, *map(str, arguments)]
    duration_s = time_call(subprocess.run, command, check=True)
    print(f"synth {name}: {duration_s / 60:.2f} minutes", flush=True)


def main() -> None:
    parser = create_parser(__doc__)
    add_photo_arguments(parser)
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--minutes", type=float, default=60, help="for all four commands")
    budget.add_argument("--steps", type=int, help="training steps, with no time limit")
    parser.add_argument("--frames", type=int, help="overrides the scene's")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    directory = options.output_directory
    if directory.exists():
        parser.error(f"OUTPUT is {directory}, which exists; expected a new directory.")
    dataset = directory / "frames"
    run_directory = directory / "run"
    photos = write_subset(options.photos, options.half, directory)
    device_arguments = "--device", options.device
    render_arguments = ["--out", dataset, *device_arguments]
    if options.frames:
        render_arguments += ["--frames", options.frames]
    if options.resolution:
        render_arguments += ["--resolution", format_resolution(options.resolution)]

    start_s = time.monotonic()
    run_stage("render", write_scene(options.photos, directory), *render_arguments)
    training_minutes = options.minutes - (time.monotonic() - start_s) / 60 - EVALUATION_MINUTES
    if options.steps:
        budget_arguments = "--steps", options.steps
    elif training_minutes >= 1:
        budget_arguments = "--minutes", f"{training_minutes:.1f}"
    else:
        sys.exit(
            f"Rendering left {training_minutes:.1f} of --minutes {options.minutes:g} for training; "
            "expected at least 1. Raise --minutes or lower --frames."
        )
    training_arguments = "--out", run_directory, "--model", options.model, *budget_arguments
    run_stage("train", dataset, *training_arguments, *device_arguments)
    score = json.loads(
        run_command(*SYNTH_COMMAND, "eval", run_directory, photos, "--json", *device_arguments)
    )
    total_minutes = (time.monotonic() - start_s) / 60
    scored_classes = [entry for entry in score["classes"] if entry["ap50"] is not None]
    print(", ".join(f"{entry['name']} {entry['ap50']:.2f}" for entry in scored_classes))
    low, high = score["map50_interval"]
    print(
        f"{score['images']} photos ({options.half}), {total_minutes:.1f} minutes in total: "
        f"mAP50 {score['map50']:.3f} ({low:.3f} to {high:.3f}), mAP50-95 {score['map50_95']:.3f}"
    )


if __name__ == "__main__":
    main()
