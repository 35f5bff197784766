import random

import pytest

from synth import SynthError
from synth.utils.output_paths import (
    remove_signature,
    sign_output,
    validate_output_directory,
    validate_output_file,
)


@pytest.mark.parametrize("seed", range(20))
def test_validate_output_file_accepts_only_an_unmodified_output_of_the_command(tmp_path, seed):
    rng = random.Random(seed)
    content = rng.randbytes(rng.randint(1, 200))
    signed = sign_output(content, "preview")
    assert remove_signature(signed) == content and sign_output(signed, "preview") == signed
    path = tmp_path / "sheet.jpg"
    path.write_bytes(signed)
    assert validate_output_file(path, ".jpg", command="preview") == path

    edited = bytearray(signed)
    edited[rng.randrange(len(content))] ^= 1
    for other in (content, edited, signed + b"key: 1\n", sign_output(content, "match")):
        path.write_bytes(other)
        with pytest.raises(SynthError, match="not an unmodified output of `synth preview`"):
            validate_output_file(path, ".jpg", command="preview")


def test_validate_output_file_that_is_an_input_is_refused_though_signed(tmp_path):
    path = tmp_path / "part.blend"
    path.write_bytes(sign_output(b"BLENDER", "blend"))
    with pytest.raises(SynthError, match="is an input"):
        validate_output_file(path, ".blend", command="blend", inputs=[path])


def test_validate_output_directory_refuses_inputs_files_and_foreign_content(tmp_path):
    dataset = tmp_path / "dataset"
    dataset.mkdir()
    (dataset / ".DS_Store").touch()
    validate_output_directory(dataset)
    (dataset / "notes.txt").touch()
    (tmp_path / "link").symlink_to(dataset)
    validate_output_directory(dataset, find_conflict=lambda: None)
    for path, inputs, reason in [
        (dataset, [], "is not empty"),
        (dataset / "notes.txt", [], "is a file"),
        (dataset / "notes.txt/out", [], "which is a file"),
        (tmp_path / "link/out", [dataset], "is inside"),
    ]:
        with pytest.raises(SynthError, match=reason):
            validate_output_directory(path, inputs)
