import json
import re

import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

import synth


@pytest.fixture
def make_dataset(tmp_path):
    """Return a YOLO dataset factory. A frame is a list of (class id, x, y, side, colour)."""

    def write_dataset(name, names, frames, background=(120, 120, 120), side_px=64):
        root = tmp_path / name
        for index, squares in enumerate(frames):
            split = "val" if index % 5 == 4 else "train"
            image = Image.new("RGB", (side_px, side_px), background)
            for _, x, y, side, colour in squares:
                box = (np.array([x, y, x, y]) + np.array([-1, -1, 1, 1]) * side / 2) * side_px
                ImageDraw.Draw(image).rectangle(box.tolist(), colour)
            for kind in ("images", "labels"):
                (root / kind / split).mkdir(parents=True, exist_ok=True)
            image.save(root / f"images/{split}/{index:04d}.png")
            lines = [f"{class_id} {x} {y} {side} {side}\n" for class_id, x, y, side, _ in squares]
            (root / f"labels/{split}/{index:04d}.txt").write_text("".join(lines))
        splits = {path.name: f"images/{path.name}" for path in (root / "images").iterdir()}
        (root / "data.yaml").write_text(yaml.safe_dump({**splits, "names": names}))
        return root

    return write_dataset


@pytest.fixture
def run_report(tmp_path):
    """Return a function that writes a report and returns the JSON content of its page."""

    def read_report_content(dataset, **options):
        page = synth.report(dataset, tmp_path / "report.html", **options).read_text("utf-8")
        return json.loads(re.search(r'id="content">(.*?)</script>', page)[1])

    return read_report_content
