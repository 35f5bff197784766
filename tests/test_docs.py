import re
from pathlib import Path

import pytest

import synth
from docs.make_api_reference import PAGE, build_reference

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")]


def test_api_reference_is_current_and_lists_every_public_name():
    reference = build_reference()
    assert PAGE.read_text("utf-8") == reference, "run: python docs/make_api_reference.py"
    assert set(re.findall(r"^## synth\.(\w+)", reference, re.M)) == set(dir(synth))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page_links_and_source_paths_exist(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), (path, anchor)
    for path in re.findall(r"`((?:synth|augment)/[a-z_/]+(?:\.py|\.txt|/))`", text):
        assert (ROOT / path).exists(), path
