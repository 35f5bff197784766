"""`synth.match`: measures colours in photos and writes them into a scene."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synth.colour_matching.estimation import Hsv, Palette, estimate_palette
from synth.colour_matching.preview import (
    ComparisonRow,
    ThumbnailRenderer,
    open_thumbnail_renderer,
    save_comparison,
)
from synth.colour_matching.samples import ColourSample, find_regions, sample_photos
from synth.colour_matching.targets import MaterialTarget, TargetIndex
from synth.scene.document import Keys
from synth.scene.editor import apply_material_edits, format_flow_yaml, sign_scene
from synth.scene.loader import load_scene
from synth.scene.lookup import BUILTIN_SCENE_DIRECTORY, LOCAL_SCENE, find_scene, get_default_scene
from synth.scene.schema import Scene
from synth.utils.errors import SynthError
from synth.utils.filesystem import open_atomic_path
from synth.utils.output_paths import choose_output_file, validate_output_file
from synth.utils.progress import NULL_PROGRESS, Progress

type Named[T] = Mapping[str, T] | Iterable[tuple[str, T]]
_MAX_PHOTOS_PER_ROW = 3


@dataclass(frozen=True)
class ColourMatch:
    """The measured colours of one class or part."""

    colours: list[Hsv]  # most frequent first
    jitter: Hsv
    samples: int
    written: bool  # False if the model is multicoloured and was not repainted
    replaced: Any  # the scene's previous `hsv`, or None


@dataclass(frozen=True)
class MatchResult:
    scene: Path
    picture: Path  # the comparison image
    matches: dict[str, ColourMatch]
    unseen: list[str]  # the classes that are in no photo


def _iter_items[T](named: Named[T]) -> Iterable[tuple[str, T]]:
    return named.items() if isinstance(named, Mapping) else named


def _resolve_output_path(scene_path: Path, out: str | Path | None) -> Path:
    if out is None and scene_path.parent.resolve() == BUILTIN_SCENE_DIRECTORY.resolve():
        if LOCAL_SCENE.exists():
            raise SynthError(
                f"{scene_path.stem} is a built-in scene, which is copied to {LOCAL_SCENE} by "
                "default, but that file exists. Set another path with --out FILE."
            )
        return LOCAL_SCENE
    path = scene_path if out is None else Path(out)
    if path.resolve() != scene_path.resolve():
        validate_output_file(out or path, ".yaml", ".yml", command="match")
    return path.resolve() if path.is_symlink() else path


def _map_materials(
    palettes: Mapping[str, Palette], targets: Mapping[str, list[MaterialTarget]]
) -> dict[Keys, dict[str, Any]]:
    """Return the new material values by their key path in the scene."""
    return {
        target.material_keys: palette.material
        for name, palette in palettes.items()
        for target in targets[name]
    }


def _has_colours_to_keep(target: MaterialTarget, scene: Scene, renderer: ThumbnailRenderer) -> bool:
    """Return whether one `hsv` would replace the model's textures or per-part colours."""
    material = target.get_material(scene)
    return not target.part and material.hsv is None and renderer.is_multicoloured(target, material)


def _build_comparison_rows(
    name: str,
    palette: Palette,
    samples: list[ColourSample],
    target: MaterialTarget,
    scene: Scene,
    renderer: ThumbnailRenderer,
    *,
    is_written: bool,
) -> list[ComparisonRow]:
    rows = []
    for hsv, indices in zip(palette.colours, palette.patch_indices, strict=True):
        caption = f"{name}\n{format_flow_yaml(list(hsv))}\nin {len(indices)} of {len(samples)}"
        material = target.get_material(scene)
        if is_written:
            material = material.model_copy(update={"hsv": hsv, "jitter": palette.jitter})
        else:
            caption += "\nkeeps its own colours"
        photos = [samples[index].tile for index in indices[:_MAX_PHOTOS_PER_ROW]]
        renders = renderer.render_thumbnails(target, material)
        rows.append(ComparisonRow(caption, photos, hsv, renders))
    return rows


def match(
    scene: str | Path | None = None,
    photos: str | Path | None = None,
    out: str | Path | None = None,
    *,
    at: Named[tuple[float, float]] = (),
    crop: Named[str | Path] = (),
    repaint: bool = False,
    progress: Progress = NULL_PROGRESS,
) -> MatchResult:
    """Measure each class's colour in photos, and write it into the scene.

    Args:
        scene: A scene file or the name of a built-in scene.
        photos: A YOLO dataset, a directory of crops named after classes, or the photo for `at`.
        out: Write a copy to this file instead of editing `scene`.
        at: Pixel coordinates `(x, y)` in `photos`, by class or part name.
        crop: An image or a directory of images, by class or part name.
        repaint: Also write the colour of multicoloured models.
        progress: Receives progress updates and warnings.
    """
    scene_path = find_scene(str(scene or get_default_scene()))
    original = load_scene(scene_path)
    output_path = _resolve_output_path(scene_path, out)
    target_index = TargetIndex(original)
    points = [(target_index.resolve_name(name), point_xy) for name, point_xy in _iter_items(at)]
    crops = [(target_index.resolve_name(name), Path(path)) for name, path in _iter_items(crop)]
    targets = target_index.by_name
    photo_path = None if photos is None else Path(photos)
    regions = find_regions(photo_path, list(targets), points, crops, progress)
    samples = sample_photos(regions, progress)
    palettes = {
        name: estimate_palette([sample.candidates for sample in samples[name]])
        for name in targets
        if name in samples
    }

    matches = {}
    rows = []
    written_targets = {}
    with open_atomic_path(output_path) as temporary_path:  # saved only if the new scene renders
        materials = _map_materials(palettes, targets)
        temporary_path.write_bytes(apply_material_edits(scene_path, output_path, materials))
        progress.start("Rendering", len(palettes), "classes")
        with open_thumbnail_renderer(temporary_path, scene_path) as renderer:
            for name, palette in palettes.items():
                written_targets[name] = [
                    target
                    for target in targets[name]
                    if repaint or not _has_colours_to_keep(target, original, renderer)
                ]
                is_written = bool(written_targets[name])
                target = (written_targets[name] or targets[name])[0]
                matches[name] = ColourMatch(
                    palette.colours,
                    palette.jitter,
                    len(samples[name]),
                    written=is_written,
                    replaced=target.get_material(original).hsv,
                )
                rows += _build_comparison_rows(
                    name, palette, samples[name], target, original, renderer, is_written=is_written
                )
                progress.advance()
        materials = _map_materials(palettes, written_targets)
        content = apply_material_edits(scene_path, output_path, materials)
        is_in_place = output_path.resolve() == scene_path.resolve()
        temporary_path.write_bytes(content if is_in_place else sign_scene(content))
        comparison_path = choose_output_file(
            output_path.with_name(f"{output_path.stem}-match.png"), "match"
        )
        save_comparison(rows, comparison_path)
    unseen = [name for name in original.class_names if name not in palettes]
    return MatchResult(output_path, comparison_path, matches, unseen)
