"""The input, outputs and metadata of a detector's ONNX file.

Input `images`: uint8 `(batch, height, width, 3)`, RGB, with sides that are multiples of 32.
Output `boxes`: float32 `(batch, n, 4)`: left, top, right and bottom in the input's pixels.
Output `scores`: float32 `(batch, n, classes)`, from 0 to 1, including any objectness factor.

The graph normalises and decodes. Letterboxing and non-maximum suppression are outside it.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from synth.utils.errors import SynthError

INPUT_NAME = "images"
OUTPUT_NAMES = ("boxes", "scores")
STRIDE = 32
MODEL_FILE_NAME = "model.onnx"  # in a run directory
_METADATA_KEY = "synth"

_Side = Annotated[int, Field(gt=0, le=16384, multiple_of=STRIDE)]
_Fraction = Annotated[float, Field(gt=0, le=1)]


class Preprocessing(BaseModel):
    """Describes `letterbox_image` for programs that run the file without synth."""

    model_config = ConfigDict(frozen=True)

    pixels: Literal["uint8 RGB NHWC"] = "uint8 RGB NHWC"
    resize: Literal["keep aspect, fit input_wh"] = "keep aspect, fit input_wh"
    pad: Literal["right and bottom, to multiples of 32"] = "right and bottom, to multiples of 32"
    pad_value: Literal[114] = 114


class ModelMetadata(BaseModel):
    """Stored as JSON in the ONNX file, so the field names are part of the file format."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    model: str  # the value of `synth train --model`
    class_names: list[str] = Field(min_length=1)
    input_wh: tuple[_Side, _Side]
    preprocessing: Preprocessing = Preprocessing()
    confidence: _Fraction = 0.5  # the default minimum score of an object
    nms_iou: _Fraction = 0.6
    votes: bool = False  # whether NMS applies box voting
    training_digests: list[str] = Field([], repr=False)  # see `fingerprints.list_digests`
    real_photos: list[str] = []  # in older files instead: 12 hex digits of each photo's SHA-256

    def to_onnx_properties(self) -> dict[str, str]:
        """Return the argument of `onnx.helper.set_model_props`."""
        return {_METADATA_KEY: self.model_dump_json()}

    @classmethod
    def from_onnx_properties(cls, properties: Mapping[str, str], path: object) -> Self:
        if _METADATA_KEY not in properties:
            raise SynthError(
                f"{path} has no '{_METADATA_KEY}' metadata, so `synth train` did not write it. "
                "Pass a run directory, or the ONNX file in it."
            )
        try:
            return cls.model_validate_json(properties[_METADATA_KEY])
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["loc"] == ("format_version",):
                raise SynthError(f"{path} comes from a newer synth. Upgrade synth.") from None
            field_name = ".".join(map(str, first_error["loc"])) or "metadata"
            raise SynthError(
                f"{path}: {field_name}: {first_error['msg']}. Export it again."
            ) from None
