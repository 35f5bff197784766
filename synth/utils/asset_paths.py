"""Resolves the texture and buffer paths in a model file that was exported on another machine."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

_ASSET_DIRECTORY_NAME = re.compile(r"tex|(texture|material|image|map|sourceimage)s?", re.IGNORECASE)
_CODE_PAGES = ("utf-8", "cp1252", "cp1250", "cp1251", "cp932", "gbk", "cp949")


def decode_text(content: bytes) -> str:
    """Decode UTF-8, or else Latin-1, which preserves the bytes for `resolve_asset_path`."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("latin-1")


def get_reference_name(reference: str) -> str:
    """Return the last component of a Windows or POSIX path, which may be quoted."""
    return re.split(r"[\\/]", reference.strip('"'))[-1]


def _normalise_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _list_name_variants(name: str) -> set[str]:
    """Return the normalised forms of `name` under URL quoting and legacy code pages."""
    variants = {name, unquote(name)}
    for code_page in _CODE_PAGES:
        with suppress(UnicodeError):
            variants.add(name.encode("latin-1", "surrogateescape").decode(code_page))
    with suppress(UnicodeError):  # a name that is not UTF-8 on the disk either
        variants.add(name.encode("latin-1").decode(errors="surrogateescape"))
    return {*map(_normalise_name, variants)}


def _list_directory(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError:
        return []


def _iter_search_directories(model_path: Path, parent_names: tuple[str, ...]) -> Iterator[Path]:
    """Yield the directories to search, the most probable first.

    Other models' directories are excluded: they may hold another `texture.png`.
    """
    expected_names = {_normalise_name(model_path.stem), _normalise_name(f"{model_path.stem}.fbm")}
    expected_names |= {variant for name in parent_names for variant in _list_name_variants(name)}

    def list_candidates(directory: Path) -> list[Path]:
        return [
            child
            for child in _list_directory(directory)
            if _normalise_name(child.name) in expected_names
            or _ASSET_DIRECTORY_NAME.fullmatch(child.name)
        ]

    exact_matches = [model_path.parent]
    for name in parent_names:  # the reference's own directory, matched case-insensitively
        exact_matches = [
            child
            for directory in exact_matches
            for child in ([directory / name] if name == ".." else list_candidates(directory))
            if _normalise_name(child.name) in _list_name_variants(name)
        ]
    yield from exact_matches
    for root in (model_path.parent, model_path.parent.parent):
        yield root
        for directory in list_candidates(root):
            yield directory
            yield from list_candidates(directory)


def resolve_asset_path(model_path: Path, reference: str) -> Path | None:
    """Return the file that `reference` names, relative to `model_path`, or None.

    Falls back to a file of the same name beside the model or in an asset directory.
    """
    model_path = model_path.resolve()
    reference_path = PurePosixPath(reference.strip('"').replace("\\", "/").removeprefix("file://"))
    with suppress(OSError, ValueError):
        # Accessing an untrusted //server/share would make Windows authenticate to it.
        if reference_path.root != "//" and (model_path.parent / reference_path).is_file():
            return model_path.parent / reference_path
    names = _list_name_variants(reference_path.name)
    for directory in _iter_search_directories(model_path, reference_path.parent.parts):
        for path in _list_directory(directory):
            if _normalise_name(path.name) in names and path.is_file():
                return path
    return None
