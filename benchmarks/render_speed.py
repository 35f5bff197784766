"""Time whole render commands on `scara_cell`, next to stock Cycles and BlenderProc."""

import argparse
import os
from pathlib import Path

import synth
from benchmarks.common import (
    PEERS_DIRECTORY,
    Subcommands,
    format_resolution,
    parse_absolute_path,
    print_header,
    print_row,
    run_command,
    time_call,
    time_synth,
)
from benchmarks.peer_plan import write_peer_plan
from synth.blender.interpreter import provide_blender_python

GPU_FRAMES_PER_STOCK_FRAME = 50


def time_synth_render(
    output_directory: Path, frame_count: int, resolution: tuple[int, int], *arguments: object
) -> float:
    """Return the seconds per frame of `synth render` with the extra `arguments`."""
    size_arguments = "--frames", frame_count, "--resolution", format_resolution(resolution)
    command = "render", "scara_cell", "--out", output_directory, *size_arguments, *arguments
    return time_synth(*command) / frame_count


def time_peer_render(
    output_directory: Path, frame_count: int, resolution: tuple[int, int], *command: object
) -> float:
    """Return the seconds per frame of `command`, with a plan and `output_directory` appended."""
    plan_path = output_directory.with_suffix(".json")
    write_peer_plan(plan_path, frame_count, resolution)
    # Blender's environment has no synth installed, and `stock_cycles.py --gpu` imports it.
    environment = os.environ | {"PYTHONPATH": str(Path(synth.__file__).parents[1])}
    duration_s = time_call(run_command, *command, plan_path, output_directory, env=environment)
    return duration_s / frame_count


def get_stock_command() -> tuple[Path, Path]:
    return provide_blender_python(), PEERS_DIRECTORY / "stock_cycles.py"


def compare_on_cpu(options: argparse.Namespace, directory: Path) -> None:
    """Compare each quality with stock Cycles, and optionally BlenderProc, on the CPU.

    --frames is for `standard`. Slower renderers get proportionally fewer.
    """
    quality_arguments = "--device", "cpu", "--quality"
    # Each renderer's title, divisor of --frames, timing function and extra arguments.
    renderers = [
        ("stock Cycles, 32 samples", 8, time_peer_render, get_stock_command()),
        ("synth standard", 1, time_synth_render, (*quality_arguments, "standard")),
        ("synth high", 16, time_synth_render, (*quality_arguments, "high")),
        ("synth paper", 16, time_synth_render, (*quality_arguments, "paper")),
    ]
    if options.blenderproc:
        command = options.blenderproc, PEERS_DIRECTORY / "blenderproc_coco.py"
        renderers += [
            ("BlenderProc, 1 sample", 4, time_peer_render, (*command, 1)),
            ("BlenderProc, 50 samples", 16, time_peer_render, (*command, 50)),
        ]
    directory = options.keep or directory
    directory.mkdir(parents=True, exist_ok=True)
    print_header("Renderer", "Frames", "Seconds per frame", "Speed-up over stock Cycles")
    stock_frame_s = None
    for index, (title, divisor, time_render, arguments) in enumerate(renderers):
        frame_count = max(1, options.frames // divisor)
        frame_s = time_render(directory / str(index), frame_count, options.resolution, *arguments)
        stock_frame_s = stock_frame_s or frame_s
        print_row(title, frame_count, f"{frame_s:.2f}", f"{stock_frame_s / frame_s:.2f}")


def compare_on_gpu(options: argparse.Namespace, directory: Path) -> None:
    """Compare `standard` with stock Cycles on a GPU, after a warm-up frame compiles the kernels.

    Stock Cycles uses one GPU, so expose only one. `--device cpu` runs on a host without any.
    """
    synth_arguments = ["--device", options.device]
    if options.processes:
        synth_arguments += ["--processes", options.processes]
    stock_command = *get_stock_command(), "--gpu"
    resolution = options.resolution
    time_synth_render(directory / "synth-warm-up", 1, resolution, *synth_arguments)
    time_peer_render(directory / "stock-warm-up", 1, resolution, *stock_command)
    stock_frame_count = max(1, options.frames // GPU_FRAMES_PER_STOCK_FRAME)
    synth_s = time_synth_render(directory / "synth", options.frames, resolution, *synth_arguments)
    stock_s = time_peer_render(directory / "stock", stock_frame_count, resolution, *stock_command)
    print(
        f"synth {1 / synth_s:.2f} frames/s, stock Cycles {1 / stock_s:.3f} frames/s: "
        f"speed-up {stock_s / synth_s:.1f}"
    )


def main() -> None:
    subcommands = Subcommands(__doc__)
    cpu_parser = subcommands.add("cpu", compare_on_cpu, frame_count=48, resolution=(640, 360))
    cpu_parser.add_argument(
        "--blenderproc",
        type=parse_absolute_path,
        metavar="PYTHON",
        help="an interpreter with bpy==4.2.* and blenderproc==2.8.0",
    )
    cpu_parser.add_argument("--keep", type=parse_absolute_path, help="a new directory for frames")
    gpu_parser = subcommands.add("gpu", compare_on_gpu, frame_count=1000, resolution=(1920, 1080))
    gpu_parser.add_argument("--device", default="gpu")
    gpu_parser.add_argument("--processes", type=int)
    subcommands.run()


if __name__ == "__main__":
    main()
