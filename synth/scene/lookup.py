"""Finds a scene by path or by name. It does not import the schema, which is slow."""

from pathlib import Path

from synth.utils.errors import SynthError, suggest_choice

# The wheel keeps the checkout's layout, so this holds in both.
BUILTIN_SCENE_DIRECTORY = Path(__file__).parents[2] / "blender_scenes"
LOCAL_SCENE = Path("scene.yaml")
DEFAULT_SCENE = "scara_cell"


def list_builtin_scenes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILTIN_SCENE_DIRECTORY.glob("*.yaml"))}


def get_default_scene() -> str:
    return str(LOCAL_SCENE) if LOCAL_SCENE.is_file() else DEFAULT_SCENE


def find_scene(file_or_name: str) -> Path:
    """Return the path of a scene file, or of the built-in scene of that name."""
    if Path(file_or_name).is_file():
        return Path(file_or_name)
    builtin_scenes = list_builtin_scenes()
    if file_or_name in builtin_scenes:
        return builtin_scenes[file_or_name]
    choices = [*builtin_scenes, *(path.name for path in Path().glob("*.y*ml"))]
    suggestion = suggest_choice(file_or_name, choices)
    raise SynthError(f"{file_or_name}: no such scene file or shipped scene. {suggestion}")
