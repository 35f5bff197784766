"""Check that Ultralytics trains an epoch on each YOLO export, after a move, without warnings.

PYTHON is the interpreter of a separate environment with `ultralytics`, which is AGPL and is never
a dependency of synth. Nothing is downloaded or uploaded. Exits with status 1 if a check fails.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import synth
from benchmarks.common import PEERS_DIRECTORY, create_parser, parse_absolute_path

MODEL_BY_FORMAT = {
    "yolo": "yolo11n.yaml",
    "yolo-seg": "yolo11n-seg.yaml",
    "yolo-obb": "yolo11n-obb.yaml",
    "yolo-pose": "yolo11n-pose.yaml",
}


def check_format(python: Path, dataset: Path, format_name: str, directory: Path) -> bool:
    """Return whether Ultralytics reads every exported image and label without a warning."""
    export = synth.export(dataset, directory / "export", format=format_name)
    config_path = export.folder.rename(directory / f"moved {format_name}") / "data.yaml"
    script_path = PEERS_DIRECTORY / "ultralytics_epoch.py"
    offline_variables = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    process = subprocess.run(
        [python, script_path, MODEL_BY_FORMAT[format_name], config_path, directory / "runs"],
        env=os.environ | offline_variables | {"YOLO_CONFIG_DIR": str(directory)},
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    if process.returncode:
        sys.exit(process.stdout)
    warnings = re.findall(r"(?m)^.*(?:WARNING|Warning|[1-9]\d* corrupt).*$", process.stdout)
    version, image_count, label_count = process.stdout.split()[-3:]
    print(
        f"{format_name}: Ultralytics {version} read {image_count} of {export.images} images and "
        f"{label_count} of {export.labels} labels, with {len(warnings)} warnings",
        *warnings,
        sep="\n  ",
        flush=True,
    )
    return not warnings and (int(image_count), int(label_count)) == (export.images, export.labels)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("python", type=parse_absolute_path, metavar="PYTHON")
    parser.add_argument("--dataset", type=Path, help="by default, ten new `scara_cell` frames")
    options = parser.parse_args()
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        dataset = options.dataset or directory / "frames"
        if not options.dataset:
            synth.render("scara_cell", dataset, frames=10, resolution=(480, 270))
        results = [
            check_format(options.python, dataset, name, directory) for name in MODEL_BY_FORMAT
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
