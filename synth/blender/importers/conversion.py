"""Runs conversion requests in the Blender process, and writes their results to the cache."""

import json
import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import bpy
import numpy as np

from synth.blender.importers.builder import AssemblyBuilder
from synth.blender.importers.materials import apply_default_texture
from synth.blender.importers.precision import recentre_assembly
from synth.blender.protocol import (
    ConversionRequest,
    DecimateRequest,
    ImportRequest,
    ReferencesRequest,
)
from synth.core.assembly import Assembly, measure_assembly
from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically

_DATA_COLLECTIONS = (
    "objects meshes materials node_groups images cameras lights actions collections armatures"
)


def clear_blender_data() -> None:
    # One batch for all collections would take quadratic time in the number of objects.
    for name in _DATA_COLLECTIONS.split():
        bpy.data.batch_remove(list(getattr(bpy.data, name)))


def _write_assembly(builder: AssemblyBuilder, output_path: Path) -> None:
    from synth.blender.importers.mesh_repair import repair_shapes, separate_overlaps

    instances = builder.build_instances()
    if not len(instances.shapes):
        raise SynthError("is empty: it has no faces. Export it again, as a solid or a mesh.")
    metadata = measure_assembly(builder.metadata, builder.shapes, instances)
    if not np.isfinite([metadata.area, *metadata.extents]).all():
        raise SynthError("holds invalid numbers: a transform is NaN or infinite. Export it again.")
    shapes, instances, metadata = recentre_assembly(builder.shapes, instances, metadata)
    if not metadata.area:
        raise SynthError("has no size: its faces have an area of 0. Export it again.")
    shapes, repairs = repair_shapes(shapes, exact_normals=builder.has_exact_normals)
    table = builder.material_table
    materials = table.finalise_materials(shapes)
    if builder.request.texture_path:
        materials = apply_default_texture(builder.request.texture_path, table, shapes, materials)
    shapes, instances, overlap_repairs = separate_overlaps(shapes, instances, metadata, materials)
    metadata = replace(
        metadata,
        repairs=metadata.repairs + repairs + overlap_repairs,
        textures=sorted(table.texture_names),
        missing_textures=sorted(table.missing_textures),
    )
    Assembly.write(output_path, shapes, instances, metadata, materials, table.textures)


def _run_importer(request: ImportRequest | ReferencesRequest, output_path: Path) -> None:
    importer = import_module(f"synth.blender.importers.{request.importer}")
    try:
        if isinstance(request, ReferencesRequest):
            references_json = json.dumps(importer.list_references(request.path))
            return write_atomically(output_path, references_json.encode(), durable=True)
        importer.import_model(builder := AssemblyBuilder(request))
    except (SynthError, OSError):
        raise
    except Exception as error:  # each parser raises its own exception types for a corrupt file
        logging.exception("cannot read %s", request.path)
        lines = str(error).strip().splitlines() or [type(error).__name__]
        reason = lines[-1].removeprefix("Error: ").rstrip(".")[:200]
        raise SynthError(f"cannot be read ({reason}). Export it again.") from None
    return _write_assembly(builder, output_path)


def run_conversion(request: ConversionRequest, output_path: Path) -> None:
    """Run `request` and write its result to `output_path`, then clear Blender's data.

    The message of a `SynthError` has no subject: the caller prefixes the model's name.
    """
    try:
        if isinstance(request, DecimateRequest):
            from synth.blender.importers.decimation import decimate_assembly

            decimate_assembly(request.assembly, request.max_triangles, output_path)
        else:
            _run_importer(request, output_path)
    finally:
        clear_blender_data()
