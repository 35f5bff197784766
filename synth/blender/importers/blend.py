"""The .blend importer, which uses the render settings. Scripts and Python drivers never run."""

from pathlib import Path

import bpy

from synth.blender.importers.builder import AssemblyBuilder, extract_meshes
from synth.utils.errors import SynthError


def _open_blend_file(path: Path) -> None:
    bpy.context.preferences.filepaths.use_scripts_auto_execute = False
    bpy.ops.wm.open_mainfile(filepath=str(path), load_ui=False, use_scripts=False)


def list_references(path: Path) -> list[str]:
    _open_blend_file(path)
    return [name.removeprefix("//") for name in bpy.utils.blend_paths(packed=False, local=True)]


def import_model(builder: AssemblyBuilder) -> None:
    _open_blend_file(builder.path)
    for library in bpy.data.libraries:
        if library.is_missing:
            raise SynthError(
                f"links to {library.filepath}, which is missing. "
                "Restore that file, or make its data local."
            )
    # Python can access only the viewport's evaluation, so the render settings are copied to it.
    for block in (*bpy.data.objects, *bpy.data.collections):
        block.hide_viewport = block.hide_render
    for blender_object in bpy.data.objects:
        for modifier in blender_object.modifiers:
            modifier.show_viewport = modifier.show_render
            if modifier.type in ("SUBSURF", "MULTIRES"):
                modifier.levels = modifier.render_levels
    units = bpy.context.scene.unit_settings
    unit_m = None if units.system == "NONE" else units.scale_length
    extract_meshes(builder, builder.set_coordinate_system(unit_m, "z"), keeps_normals=True)
