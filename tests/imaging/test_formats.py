import numpy as np
import pillow_heif
import pytest
from PIL import Image

from synth.dataset.yolo_dataset import open_yolo_dataset
from synth.detection.depth_io import pair_with_depth
from synth.imaging.image_io import encode_png, read_pixels
from synth.imaging.video import find_media_sources
from synth.rendering.environment_assets import EnvironmentAssets
from synth.scene.loader import load_scene
from tests.support import write_scene

READABLE_NAMES = ["a.HEIC", "b.avif", "c.jfif", "d.pgm", "e.ppm", "f.png"]
UNSUPPORTED_NAMES = ["g.CR3", "h.jxl", "i.gif"]


@pytest.fixture
def image_directory(tmp_path):
    pillow_heif.register_heif_opener()
    directory = tmp_path / "images"
    directory.mkdir()
    for name in READABLE_NAMES:
        Image.new("L" if name == "d.pgm" else "RGB", (64, 48), "grey").save(directory / name)
    for name in [*UNSUPPORTED_NAMES, "notes.md", "Thumbs.db", "._g.CR3"]:
        (directory / name).write_bytes(b"content")
    return directory


def assert_only_unsupported_files_logged(caplog):
    assert len(caplog.messages) == len(UNSUPPORTED_NAMES)
    assert all(name in caplog.text for name in UNSUPPORTED_NAMES)
    assert "._g" not in caplog.text


def load_assets(directory):
    box = {"class": "box", "box": (1, 1, 1)}
    scene_path = write_scene(directory, [box], environment={"photos": "images"})
    return EnvironmentAssets(load_scene(scene_path), scene_path)


@pytest.mark.parametrize("list_file", [False, True])
def test_open_yolo_dataset_reads_each_format_and_names_skipped_files(
    image_directory, caplog, list_file
):
    if list_file:
        lines = [f"images/{name}" for name in READABLE_NAMES + UNSUPPORTED_NAMES]
        (image_directory.parent / "train.txt").write_text("\n".join(lines))
    dataset = open_yolo_dataset(image_directory.parent)
    assert [item.image_path.name for item in dataset.items] == READABLE_NAMES
    assert all(
        dataset.read_record(item)["camera"]["resolution"] == [64, 48] for item in dataset.items
    )
    assert [path.name for path in dataset.skipped_images] == UNSUPPORTED_NAMES
    assert_only_unsupported_files_logged(caplog)


def test_open_yolo_dataset_with_converted_copy_lists_photo_once(image_directory, caplog):
    Image.new("RGB", (64, 48)).save(image_directory / "a.jpg")
    items = open_yolo_dataset(image_directory).items
    assert [item.image_path.name for item in items] == ["a.jpg", *READABLE_NAMES[1:]]
    assert "a.HEIC: another image has the same name" in caplog.text


def test_find_media_sources_lists_each_format_and_names_skipped_files(image_directory, caplog):
    assert [
        source.image_path.name for source in find_media_sources(image_directory)
    ] == READABLE_NAMES
    assert_only_unsupported_files_logged(caplog)


def test_environment_assets_convert_each_format_and_name_skipped_files(image_directory, caplog):
    assets = load_assets(image_directory.parent)
    assets.convert()
    means = [read_pixels(file.path).mean() for file in assets.photos]
    assert means == pytest.approx([128] * len(READABLE_NAMES), abs=2)
    assert_only_unsupported_files_logged(caplog)


def test_environment_assets_after_bit_depth_change_do_not_use_stale_cache(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/a.png").write_bytes(encode_png(np.full((8, 8), 800, np.uint16)))
    for bit_depth, expected_value in ((10, 200), (12, 50)):
        (tmp_path / ".bit-depth").write_text(str(bit_depth))
        assets = load_assets(tmp_path)
        assets.convert()
        assert read_pixels(assets.photos[0].path).mean() == expected_value


@pytest.mark.parametrize("names", [("7.jpg", "7.pgm"), ("7.ppm", "7.pgm"), ("7.pgm", "7.npy")])
def test_pair_with_depth_in_shared_directory_distinguishes_pgm_roles(tmp_path_factory, names):
    directory = tmp_path_factory.mktemp("frames")
    photo_path, depth_path = (directory / name for name in names)
    photo_path.touch()
    depth_path.touch()
    photo_paths = [source.image_path for source in find_media_sources(directory)]
    assert pair_with_depth(photo_paths, directory) == {photo_path: depth_path}


@pytest.mark.parametrize("list_images", [find_media_sources, open_yolo_dataset])
def test_subdirectories_of_input_share_bit_depth(tmp_path, list_images):
    for name, value in (("night", 801), ("day/line1", 4001), ("depth", 60_001)):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.png").write_bytes(encode_png(np.full((8, 8), value, np.uint16)))
    list_images(tmp_path)
    assert read_pixels(tmp_path / "night/0.png").max() == 801 >> 4
