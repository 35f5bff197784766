"""Charts as image files."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontEntry, fontManager

from synth.imaging.drawing import MISSING_GLYPH_WARNING, find_font_paths
from synth.utils.filesystem import open_atomic_path


@cache
def _register_fonts() -> list[str]:
    """Add synth's fonts to matplotlib, and return their family names in fallback order."""
    entries = [
        FontEntry(fname=path, name=f"synth {Path(path).stem}", weight=400, size="scalable")
        for path in find_font_paths()
    ]
    fontManager.ttflist += entries
    return [entry.name for entry in entries]


@contextmanager
def open_figure(path: Path, size_in: tuple[float, float]) -> Iterator[Figure]:
    """Yield a figure, and save it as a PNG. It needs no display, and `$` in a name stays text."""
    settings: Any = {"text.parse_math": False, "font.size": 9, "font.family": _register_fonts()}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH_WARNING)  # the chart shows a placeholder
        figure = Figure(size_in, dpi=110, layout="constrained")
        yield figure
        with open_atomic_path(path, optional=True) as temporary_path:
            figure.savefig(temporary_path, format="png")
