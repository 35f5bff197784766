"""The `ModelFormat` registry."""

from pathlib import Path

import pytest

import synth.blender
from synth import SynthError
from synth.cad import formats
from synth.cad.conversion import ModelFileIndex
from synth.cad.formats import MODEL_FORMATS, ModelFormat, Signature


def test_registry_records_have_unique_suffixes_and_existing_importers():
    suffixes = [suffix for record in MODEL_FORMATS for suffix in record.suffixes]
    assert len(suffixes) == len(set(suffixes))
    directory = Path(synth.blender.__file__).with_name("importers")
    for record in MODEL_FORMATS:
        assert record.importer is None or (directory / f"{record.importer}.py").is_file()


def test_registry_with_a_new_record_validates_and_dispatches_its_files(tmp_path, monkeypatch):
    record = ModelFormat((".xyz",), "xyz", (Signature("XYZ", b"XYZ1"),), colour_space="srgb")
    monkeypatch.setattr(formats, "MODEL_FORMATS", (*MODEL_FORMATS, record))
    monkeypatch.setitem(formats.FORMATS_BY_SUFFIX, ".xyz", record)
    for name, content in (("a.xyz", "XYZ1"), ("a.stl", "XYZ1"), ("b.xyz", "other")):
        (tmp_path / name).write_text(content)
    request = ModelFileIndex().load_file(tmp_path / "a.xyz").request
    assert (request.importer, request.has_linear_colours) == ("xyz", False)
    with pytest.raises(SynthError, match=r"is named \.stl, but is XYZ"):
        ModelFileIndex().load_file(tmp_path / "a.stl")
    with pytest.raises(SynthError, match=r"is not a \.xyz file"):
        ModelFileIndex().load_file(tmp_path / "b.xyz")
