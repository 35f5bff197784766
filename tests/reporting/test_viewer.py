import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import synth
from synth.core import masks
from synth.dataset.yolo_dataset import open_yolo_dataset

BROWSERS = "chromium", "chromium-browser", "google-chrome", "chrome"
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if not (executable := next(filter(None, map(shutil.which, BROWSERS)), None)):
        pytest.skip("no Chromium or Chrome on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS)


@pytest.fixture
def open_report(browser, tmp_path):
    """Return a function that opens a report. Any console output or request fails the test."""
    page, problems, out = browser.new_page(), [], tmp_path / "report.html"
    page.on("pageerror", problems.append)
    page.on("console", problems.append)
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request))

    def load_page(dataset, **options):
        page.goto(synth.report(dataset, out, **options).as_uri())
        return page

    yield load_page
    page.close()
    assert problems == []


def test_viewer_filters_and_dialog_show_matching_frames(open_report, make_dataset):
    nut, bolt = (0, 0.3, 0.3, 0.2, "red"), (1, 0.7, 0.7, 0.2, "blue")
    page = open_report(make_dataset("d", ["nut", "bolt"], [[nut], [nut, bolt], [], [nut], [bolt]]))

    def get_visible_frames():
        return [text[:4] for text in page.locator("figcaption").all_inner_texts()]

    assert len(get_visible_frames()) == 5
    assert page.locator("#charts h3").all_inner_texts() == ["Box size", "Box shape", "Box position"]
    assert page.get_by_label("Masks").is_hidden()
    page.get_by_role("button", name="Empty frames").click()
    assert get_visible_frames() == ["0002"]
    page.locator("#filter").get_by_role("button", name="bolt").click()
    assert get_visible_frames() == ["0001", "0004"]
    page.locator("#gallery button").first.click()
    page.keyboard.press("ArrowRight")
    assert page.locator("#viewer-caption").inner_text().startswith("0004")
    page.keyboard.press("Escape")
    page.get_by_label("Split").select_option("val")
    assert get_visible_frames() == ["0004"]
    page.get_by_label("Boxes").uncheck()
    assert page.locator("#gallery .box").is_hidden()


def test_viewer_with_markup_in_names_shows_plain_text(open_report, make_dataset):
    names = ['</script><b id="bold">M6 & "M8"</b>', "<!-- $title Größe 螺丝"]
    frames = [[(0, 0.3, 0.3, 0.2, "red"), (1, 0.7, 0.7, 0.2, "blue")]]
    root = make_dataset("R&amp;D $style", names, frames)
    for file in [*root.glob("*/train/0000.*")]:
        file.rename(file.with_stem("a&lt;b 'c'"))
    page = open_report(root, real=root)
    page.locator("#gallery button").click()
    assert page.locator("#bold").count() == 0
    assert page.locator("h1").inner_text() == "R&amp;D $style"
    assert page.locator("#enlarged text").all_text_contents() == names
    assert page.locator("#classes td:first-child").all_text_contents() == names
    assert page.locator("#viewer-caption").inner_text().startswith("a&lt;b 'c'.png")
    assert f"Colour of {names[0]}" in page.locator("#colours").text_content()


def test_viewer_masks_match_record_masks(open_report, scara_dataset):
    dataset = open_yolo_dataset(scara_dataset)
    item = max(dataset.items, key=lambda item: item.label_path.stat().st_size)
    labelled = [
        instance for instance in dataset.read_record(item)["instances"] if instance["label_box"]
    ]
    expected = np.any([masks.decode_mask(instance["mask"]) for instance in labelled], axis=0)
    page = open_report(scara_dataset)
    assert page.locator("#charts h3").count() == 6
    page.get_by_label("Boxes").uncheck()
    page.add_style_tag(
        content="""#gallery figure:has([alt='NAME']) .frame {
            position: fixed; top: 0; left: 0; z-index: 2; width: 320px; background: #000 }
        .frame img { opacity: 0 } .frame .mask { color: #fff; opacity: 1 }""".replace(
            "NAME", item.image_path.name
        )
    )
    screenshot = page.screenshot(clip={"x": 0, "y": 0, "width": 320, "height": 180})
    drawn = np.asarray(Image.open(BytesIO(screenshot)).convert("L")) > 160
    assert (drawn & expected).sum() / (drawn | expected).sum() > 0.93


def test_viewer_suggestions_fit_narrow_viewport(open_report, scara_dataset, make_dataset):
    photos = make_dataset("p", ["Blue cube"], [[(0, 0.5, 0.5, 0.5, "green")]])
    page = open_report(scara_dataset, real=photos)
    suggestions = page.locator("#real").inner_text()
    assert "camera.orbit.radius: [" in suggestions
    assert "objects[2].children[4].one_of[0].children[0].material.hsv: [120" in suggestions
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_report_with_cjk_class_name_loads_embedded_font(open_report, make_dataset):
    page = open_report(make_dataset("d", ["螺栓"], [[(0, 0.3, 0.3, 0.2, "red")]]))
    script = """document.fonts.load('12px "Class names"', '螺栓').then(([font]) => font.status)"""
    assert page.evaluate(script) == "loaded"
