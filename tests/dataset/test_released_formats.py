"""`format_1` holds two shards as version 0.1.0 wrote them. Never render them again."""

import shutil
from pathlib import Path

from pycocotools.coco import COCO

import synth


def test_merge_and_export_with_format_1_shards_succeed(tmp_path):
    shards = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "shards")
    merged = synth.merge(shards, tmp_path / "merged")
    assert (merged.frames, merged.labels) == (5, {"gripper": 5})
    synth.export(merged.folder, format="coco", out=tmp_path / "coco")
    readers = [COCO(file) for file in (tmp_path / "coco/annotations").glob("*.json")]
    masks = [
        reader.annToMask(annotation) for reader in readers for annotation in reader.anns.values()
    ]
    assert len(masks) == 5 and all(mask.any() for mask in masks)
    synth.export(merged.folder, format="bop", out=tmp_path / "bop")
    assert (tmp_path / "bop/models/obj_000001.ply").is_file()
