import numpy as np
import pytest
from PIL import Image

from synth.imaging.drawing import CaptionedBox, draw_boxes, render_caption, save_image_grid
from synth.imaging.plots import open_figure
from synth.utils.output_paths import validate_output_file

WHITE = (255, 255, 255)
# A missing glyph is drawn as one placeholder for its whole script, so the pair would look alike.
NAME_PAIRS = [("螺栓", "齿轮"), ("ボル", "ナッ"), ("볼트", "너트"), ("łż", "ąę"), ("вал", "ось")]


@pytest.mark.parametrize("names", [*NAME_PAIRS, ("مسمار", "صمولة")])
def test_draw_boxes_with_non_ascii_names_draws_distinct_glyphs(names):
    images = [Image.new("RGB", (80, 60), WHITE) for _ in names]
    for image, name in zip(images, names, strict=True):
        draw_boxes(image, [CaptionedBox((5, 20, 50, 50), WHITE, name)])
        assert np.min(image) < 128
    assert images[0] != images[1]


@pytest.mark.parametrize("names", NAME_PAIRS)
def test_open_figure_with_non_ascii_names_draws_distinct_glyphs(tmp_path, names):
    images = []
    for name in names:
        with open_figure(tmp_path / "chart.png", (1, 0.4)) as figure:
            figure.text(0.1, 0.3, f"${name}_$")  # invalid as mathtext
        images.append(np.asarray(Image.open(tmp_path / "chart.png")))
    assert not np.array_equal(*images)


def test_render_caption_joins_arabic_letters():
    isolated_width = 4 * (render_caption("س", WHITE, 24).width - 4)
    assert render_caption("سسسس", WHITE, 24).width < 0.9 * isolated_width


@pytest.mark.parametrize("text", ["", " \n", "\u200b", "a\udcff"])
def test_render_caption_with_unprintable_text_keeps_line_height(text):
    assert render_caption(text, WHITE, 12).height == render_caption("a", WHITE, 12).height


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_save_image_grid_writes_replaceable_image(tmp_path, suffix):
    path = tmp_path / f"grid{suffix}"
    save_image_grid([Image.new("RGB", (20, 10))] * 3, path, command="preview")
    assert np.shape(Image.open(path)) == (24, 44, 3)
    assert validate_output_file(path, suffix, command="preview") == path
