"""The commands `init`, `inspect`, `match` and `calibrate`."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import synth
from synth.cli import common
from synth.cli.common import run_with_progress
from synth.utils.errors import format_command

_PIXEL_PATTERN = re.compile(
    r"\s*[(\[]?\s*(-?\d+(?:\.\d*)?)\s*[,;x ]\s*(-?\d+(?:\.\d*)?)\s*[)\]]?\s*"
)
_MAX_PARTS_SHOWN = 40
_MAX_COLOURS_SHOWN = 8
_SOURCE_DESCRIPTIONS = {"file": "declared", "option": "as given", "guess": "a guess"}


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--out", type=Path, default="scene.yaml", metavar="FILE", help="Output scene file.")
@click.option(
    "--units", metavar="U", help="Length unit of files that declare none: mm, cm, m, um, in or ft."
)
@click.option(
    "--distance",
    type=(float, float),
    metavar="MIN MAX",
    help="Camera-to-object distance in metres.",
)
@click.option("--camera", type=Path, metavar="FILE", help="An OpenCV or ROS calibration file.")
def init(
    models: tuple[str, ...],
    out: Path,
    units: str | None,
    distance: tuple[float, float] | None,
    camera: Path | None,
) -> None:
    """Write a scene with one class for each model.

    MODEL is a CAD file, a directory or a glob such as parts/*. Textures and other sidecar files are
    skipped. An existing scene is never overwritten.
    """
    from synth.cad.inspection import format_extents

    result = run_with_progress(
        synth.init, models=models, out=out, units=units, distance=distance, camera=camera
    )
    width = max(map(len, result.classes))
    for name, inspection in result.classes.items():
        unit = f"{inspection.units}, {_SOURCE_DESCRIPTIONS[inspection.units_from]}"
        click.echo(f"  {name:{width}}  {format_extents(inspection.extents_m)}  (unit: {unit})")
    for note in result.notes:
        click.echo(click.format_filename(f"Note: {note}"))
    preview = format_command("synth", "preview", result.scene)
    click.echo(click.format_filename(f"Wrote {result.scene}. Check the sizes, then: {preview}"))


@click.command()
@click.argument("model", type=Path)
@click.option("--units", metavar="U", help="The file's length unit: mm, cm, m, um, in or ft.")
@click.option("--json", "as_json", is_flag=True, help="Print the full result as JSON.")
def inspect(model: Path, units: str | None, as_json: bool) -> None:
    """List a model's parts, size, units, colours and problems."""
    from synth.cad.inspection import format_extents

    inspection = synth.inspect(model, units=units)
    if as_json:
        click.echo(json.dumps(asdict(inspection), indent=1))
        return
    more_colours = " and more" if len(inspection.colours) > _MAX_COLOURS_SHOWN else ""
    rows = {
        "Model": click.format_filename(model),
        "Size": format_extents(inspection.extents_m),
        "Area": f"{inspection.area_m2:.4g} m2",
        "Units": f"{inspection.units} ({_SOURCE_DESCRIPTIONS[inspection.units_from]})",
        "Up axis": f"{inspection.up} ({_SOURCE_DESCRIPTIONS[inspection.up_from]})",
        "Triangles": f"{inspection.triangles:,}",
        "Colours": " ".join(inspection.colours[:_MAX_COLOURS_SHOWN]) + more_colours or "none",
        "Textures": ", ".join(inspection.textures),
        "Joints": ", ".join(inspection.joints),
        "Parts": f"{inspection.part_count:,}",
    }
    for heading, text in rows.items():
        if text:
            click.echo(f"{heading:10} {text}")
    for part in inspection.parts[:_MAX_PARTS_SHOWN]:
        copies = f"{part.copies} copies, " if part.copies > 1 else ""
        click.echo(f"{'  ' * (part.depth + 1)}{part.name}  ({copies}{part.triangles:,} triangles)")
    if len(inspection.parts) > _MAX_PARTS_SHOWN:
        click.echo(
            f"  and {len(inspection.parts) - _MAX_PARTS_SHOWN:,} more names, which --json lists"
        )
    click.echo("Problems" + ("" if inspection.problems else "   none"))
    for problem in inspection.problems:
        click.echo(f"  {problem}")


def _parse_points(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
    points = []
    for text in texts:
        name, _, coordinates = text.rpartition("=")
        if not (name and (pixel := _PIXEL_PATTERN.fullmatch(coordinates))):
            raise click.BadParameter(f"got '{text}'; expected NAME=X,Y, such as bracket=412,230.")
        points.append((name, (float(pixel[1]), float(pixel[2]))))
    return points


def _parse_crops(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
    crops = [text.partition("=") for text in texts]
    for name, equals, file in crops:
        if not (name and file):
            raise click.BadParameter(
                f"got '{name}{equals}{file}'; expected NAME=FILE, such as bracket=bracket.jpg."
            )
    return [(name, Path(file).expanduser()) for name, _, file in crops]


@click.command()
@click.argument("scene", required=False)
@click.argument("photos", required=False)
@click.option(
    "--out", type=Path, metavar="FILE", help="Write a new scene file instead of editing SCENE."
)
@click.option(
    "--at",
    metavar="NAME=X,Y",
    multiple=True,
    callback=_parse_points,
    help="Pixel coordinates of a class or part, if PHOTOS is one photo. Repeatable.",
)
@click.option(
    "--crop",
    metavar="NAME=FILE",
    multiple=True,
    callback=_parse_crops,
    help="A crop of a class or part, or a directory of crops. Repeatable.",
)
@click.option("--repaint", is_flag=True, help="Also recolour multi-coloured models.")
def match(scene: str | None, photos: str | None, **arguments: Any) -> None:
    """Set the colours of a scene's classes from real photos.

    PHOTOS is a YOLO dataset, or a directory of crops named after the classes. SCENE defaults to
    scene.yaml. Only its `hsv` and `jitter` keys change.
    """
    if (
        scene
        and not photos
        and Path(scene).exists()
        and not scene.lower().endswith((".yaml", ".yml"))
    ):
        scene, photos = None, scene
    result = run_with_progress(synth.match, scene=scene, photos=photos, **arguments)
    for name, colour_match in result.matches.items():
        colours = ", ".join(str(list(hsv)) for hsv in colour_match.colours)
        jitter = list(colour_match.jitter)
        line = f"{name}: hsv {colours}, jitter {jitter}, samples {colour_match.samples}"
        if not colour_match.written:
            line += "; not written, as its model has several colours (--repaint replaces them)"
        elif colour_match.replaced:
            line += f"; was {colour_match.replaced}".replace("(", "[").replace(")", "]")
        click.echo(line)
    if result.unseen:
        click.echo(f"In no photo, so left as they were: {', '.join(result.unseen)}")
    click.echo(f"Saved {result.scene}. Photos and renders side by side: {result.picture}")


@click.command()
@click.argument("photos", nargs=-1)
@click.option(
    "--out", type=Path, metavar="FILE", help="Output file. Default: camera.yaml or board.pdf."
)
@click.option("--square", type=float, metavar="MM", help="Printed square size. Default: 25.")
@click.option(
    "--chessboard",
    metavar="WxH",
    callback=common.parse_size_option,
    help="Inner corner counts of a plain chessboard, used instead of synth's board.",
)
@click.option(
    "--pose",
    type=Path,
    metavar="PHOTO",
    help="The photo with the board at the world origin. Default: the first.",
)
def calibrate(**arguments: Any) -> None:
    """Calibrate a camera's intrinsics and pose from photos of a board.

    Without PHOTOS, write the calibration board as a PDF to print.
    """
    result = run_with_progress(synth.calibrate, **arguments)
    if isinstance(result, Path):
        click.echo(
            f"Saved {result}. Print it at 100% and fix it to something flat.\n"
            "Take one photo of it lying where the parts will be, with the camera in its place,\n"
            "then about 15 with it tilted and in every corner. Then run: synth calibrate PHOTOS"
        )
        return
    pinhole = result.lens.pinhole
    x, y, z = result.position_m
    click.echo(
        f"{result.file}: {pinhole.width}x{pinhole.height}, "
        f"fx {pinhole.fx:.1f}, fy {pinhole.fy:.1f}, cx {pinhole.cx:.1f}, cy {pinhole.cy:.1f}\n"
        f"Error {result.error_px:.2f} px over {len(result.photos)} photos\n"
        f"In {result.pose_photo}, the camera is at [{x:.3f}, {y:.3f}, {z:.3f}] m from the board\n"
        "In a scene, leaving out 'pose' to keep the orbit:\n"
        f"camera:\n  calibration: {result.file.as_posix()}\n  pose: calibration"
    )
