"""The scene schema, except its `camera` section. Field docstrings are user documentation."""

import reprlib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from synth.core.frame_spec import MAX_LAMPS, MaterialPreset
from synth.core.geometry import normalise_unit
from synth.scene.camera_schema import CameraSettings
from synth.scene.fields import Angle, Coordinate, FilePath, Point, Range, Section, UnitInterval

MAX_COPIES = 5_000

Quality = Literal["standard", "high", "paper"]
Hdri = Literal["city", "courtyard", "forest", "interior", "night", "studio", "sunrise", "sunset"]
Brightness = Annotated[float, Field(ge=0, le=100)]


class Environment(Section):
    """Lighting, background and distractors, sampled independently for each frame."""

    empty: UnitInterval = 0.03
    """The fraction of frames that omit all scattered objects without a `count`."""
    upright: UnitInterval = 0.6
    """The fraction of scattered objects that keep their modelled up axis. The others rest in a
    random stable pose."""
    stacked: UnitInterval = 0.12
    """The fraction of scattered objects that lie on another object, if one has a flat top."""
    held: UnitInterval = 0.12
    """The fraction of scattered objects that are in the air."""
    clutter: Range[Annotated[int, Field(ge=0, le=200)]] = (8, 40)
    """The number of distractors: unlabelled shapes around and in front of the objects. None
    resembles a class."""
    decoys: UnitInterval = 0
    """The fraction of distractors that take an object's colour, so that the detector must learn
    shape."""
    floor: bool = True
    """A floor under the objects, whenever the camera is above it."""
    patterns: bool = True
    """Use procedural textures on the floor, background and distractors. If false, each has one
    colour."""
    photos: FilePath | None = None
    """An image, or a directory of images, for the background of half of the frames. They must not
    show your parts, which would have no label."""
    textures: FilePath | None = None
    """An image, or a directory of images, to tile the floor with. Replaces the procedural
    textures."""
    hdris: list[Hdri] = Field(default=list(get_args(Hdri)), min_length=1)
    """The HDRIs, of those included in Blender, that light the scene."""
    hdri_files: FilePath | None = None
    """An .hdr or .exr environment map, or a directory of them. Replaces `hdris`."""
    ambient: Range[Brightness] = (0.55, 1.1)
    """The HDRI's mean brightness. At 1, an upward-facing surface renders in its base colour."""
    lamps: Range[Annotated[int, Field(ge=0, le=MAX_LAMPS)]] = (0, 2)
    """The number of lights from above, each with a random direction, colour temperature and
    softness."""
    lamp_strength: Range[Brightness] = (0.1, 1.0)
    """The total brightness of the lamps."""
    lamp_temperature: Range[Annotated[float, Field(ge=1500, le=20_000)]] = (4000, 8500)
    """The colour temperature in kelvin. 6500 is white."""
    lamp_softness: Range[Annotated[float, Field(ge=0, le=120)]] = (1, 40)
    """A lamp's angular diameter in degrees. Small lamps cast sharp shadows."""
    exposure: Range[Annotated[float, Field(ge=-10, le=10)]] = (-0.7, 0.7)
    """The exposure offset in stops."""


Hue = Annotated[float, Field(ge=0, le=360)]
Hsv = tuple[Hue, UnitInterval, UnitInterval]
Palette = Annotated[list[Hsv], Field(min_length=1)]
_HSV_ADAPTER = TypeAdapter[Hsv](Hsv)
_PALETTE_ADAPTER = TypeAdapter[Palette](Palette)


def _validate_hsv(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Validate only the union member that `value` resembles, so that errors are specific."""
    if value is None or value == "any":
        return validate(value)
    if not isinstance(value, list | tuple):
        raise ValueError(
            f"got {reprlib.repr(value)}; expected [hue, saturation, value] such as "
            "[222, 0.85, 0.7], or 'any'"
        )
    is_palette = value and isinstance(value[0], list | tuple)
    return (
        _PALETTE_ADAPTER.validate_python(value)
        if is_palette
        else _HSV_ADAPTER.validate_python(value)
    )


def _normalise_preset(value: Any) -> Any:
    name = "_".join(str(value).lower().replace("-", " ").split())
    return {"bare_metal": "metal", "brushed": "brushed_metal", "paint": "painted"}.get(name, name)


class Material(Section):
    """Material overrides. An absent key keeps the model file's value."""

    hsv: Annotated[Hsv | Palette | Literal["any"] | None, WrapValidator(_validate_hsv)] = None
    """Hue in degrees, then saturation and value from 0 to 1, as picked from an sRGB photo. Given a
    list of colours, each instance gets one of them. `any` samples a random colour for each."""
    jitter: tuple[Hue, UnitInterval, UnitInterval] = (4, 0.05, 0.06)
    """The maximum offset of each instance's hue, saturation and value from `hsv`."""
    preset: Annotated[MaterialPreset, BeforeValidator(_normalise_preset)] | None = None
    """The type of material. The keys below override its values."""
    roughness: Range[UnitInterval] | None = None
    """0 is a mirror finish and 1 is matte."""
    metal: UnitInterval | None = None
    """0 for plastic or paint, 1 for bare metal."""
    opacity: Annotated[float, Field(gt=0, le=1)] | None = None
    """Under 1 is translucent. The object is still labelled, as are objects visible through it."""

    @model_validator(mode="after")
    def _validate_jitter(self) -> Self:
        if "jitter" in self.model_fields_set and self.hsv is None:
            raise ValueError("'jitter' varies 'hsv': add 'hsv', or remove 'jitter'")
        return self


def _validate_class_name(name: str) -> str:
    if len(name.strip().splitlines()) != 1:
        raise ValueError(f"got {name!r}; expected one line of text, or no 'class' for scenery")
    return name.strip()


Units = Annotated[Literal["m", "cm", "mm", "um", "in", "ft"], BeforeValidator(normalise_unit)]
ClassName = Annotated[str, AfterValidator(_validate_class_name)]


class Part(Section):
    """Named parts of an assembly, or links of a robot."""

    class_name: ClassName | None = Field(default=None, alias="class")
    """Labels each matching part separately, and excludes it from the model's label."""
    material: Material = Material()
    """Overrides the model's material for the matching parts."""

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if self.class_name is None and "material" not in self.model_fields_set:
            raise ValueError("give the part a 'class' or a 'material'")
        return self


class Entry(Section):
    """A model, a group, or a choice between several."""

    class_name: ClassName | None = Field(default=None, alias="class")
    """The class name. Ids follow first appearance, from 0. An object without one is unlabelled
    scenery."""
    model: FilePath | None = None
    """A STEP, IGES, STL, OBJ, PLY, OFF, 3MF, glTF, GLB, FBX, DAE, USD, URDF or .blend file,
    relative to the scene file."""
    units: Units | None = None
    """The model file's length unit. By default, the unit that the file declares, or else m."""
    up: Literal["z", "y"] | None = None
    """The model file's up axis. By default, the axis that the file declares, or else z."""
    max_triangles: Annotated[int, Field(ge=4)] | None = None
    """Decimates the model to this many triangles, preserving its silhouette and sharp edges."""
    parts: dict[str, Part] = Field(default_factory=dict)
    """A class or material for parts, by name or by a pattern such as `bolt*`. `synth inspect`
    lists the names."""
    material: Material = Material()
    """Overrides the model file's materials."""
    joints: dict[str, Range[Angle]] = Field(default_factory=dict)
    """Values of URDF joints by name, in degrees or metres. Other joints are sampled within their
    limits."""
    keypoints: dict[str, Point] = Field(default_factory=dict)
    """Named points on a labelled object, in metres from its origin. By default, the corners of its
    3D bounding box."""
    count: Range[Annotated[int, Field(ge=0, le=MAX_COPIES)]] | None = None
    """The number of instances in a frame. By default: one in each of the `slots`, a random number
    for a scattered class (one in a plain scene), or else 1."""
    chance: UnitInterval = 1.0
    """The probability that each instance is present."""
    position: tuple[Range[Coordinate], Range[Coordinate], Range[Coordinate]] | None = None
    """The position of the model file's origin. Without it or `slots`, instances are scattered."""
    rotation: tuple[Range[Angle], Range[Angle], Range[Angle]] | None = None
    """XYZ Euler angles. By default, scattered instances rest in a stable pose, with a random
    yaw."""
    slots: Annotated[list[Point], Field(min_length=1)] | None = None
    """Positions that instances occupy at random, one each. `position` is then an offset from the
    slot."""
    children: list[Entry] = Field(default_factory=list)
    """Objects attached to this one, in its coordinate frame. Those without a class share its
    label."""
    one_of: list[Entry] = Field(default_factory=list)
    """Like `children`, but each instance gets exactly one of them, with equal probability."""

    @property
    def model_key(self) -> str:
        """A key that is equal for entries that can share their meshes."""
        rules = [
            (name, part.class_name is not None, "material" in part.model_fields_set)
            for name, part in self.parts.items()
        ]
        return f"{self.model}{f' {rules}' if rules else ''} {self.max_triangles or ''}".strip()

    def resolve_material(self, part: str | None) -> Material:
        """Return the model's material with the overrides of `parts[part]`, if `part` is given."""
        if part is None:
            return self.material
        overrides = self.parts[part].material
        return self.material.model_copy(
            update={key: getattr(overrides, key) for key in overrides.model_fields_set}
        )

    @property
    def has_class(self) -> bool:
        """Whether this entry, or any descendant, has a class."""
        return any(descendant.class_name for _, descendant in iter_entries([self]))

    @property
    def is_scattered(self) -> bool:
        return not (self.position or self.slots)

    @property
    def count_range(self) -> tuple[int, int]:
        default = len(self.slots) if self.slots else 1
        return self.count or (default, default)

    @property
    def max_model_count(self) -> int:
        """The maximum number of models that this entry and its descendants add to a frame."""
        option_count = max((option.max_model_count for option in self.one_of), default=0)
        child_count = sum(child.max_model_count for child in self.children)
        return self.count_range[1] * (bool(self.model) + child_count + option_count)

    @property
    def has_position_range(self) -> bool:
        return any(low < high for low, high in self.position or ())

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if not (self.model or self.children or self.one_of):
            raise ValueError("add 'model' with the path of a CAD file, or 'children' or 'one_of'")
        model_keys = {"units", "up", "max_triangles", "parts", "material", "joints"}
        unused_keys = sorted(self.model_fields_set & model_keys)
        if unused_keys and not self.model:
            raise ValueError(f"'{unused_keys[0]}' applies to a model: move it beside each 'model'")
        if self.keypoints and self.class_name is None:
            raise ValueError("'keypoints' belong to a label: add 'class', or move them beside it")
        if self.slots and self.count_range[1] > len(self.slots):
            raise ValueError(
                f"'count' of {self.count_range[1]} exceeds the {len(self.slots)} slots: lower it "
                "or add slots"
            )
        if self.position:
            self._validate_distinct_positions()
        for descendant in (*self.children, *self.one_of):
            descendant._validate_distinct_positions()
        return self

    def _validate_distinct_positions(self) -> None:
        if self.count_range[1] > 1 and not (self.slots or self.has_position_range):
            raise ValueError(
                f"'count' puts {self.count_range[1]} instances at one position: give 'slots', or "
                "ranges in 'position' such as [[-0.1, 0.1], [-0.1, 0.1], 0]"
            )


def iter_entries(entries: Sequence[Entry], key: str = "objects") -> Iterator[tuple[str, Entry]]:
    """Yield each entry's key path in the scene file, and the entry, in pre-order.

    Each of an entry's `parts` is yielded as an entry with a class and a material but no model.
    """
    for index, entry in enumerate(entries):
        yield f"{key}[{index}]", entry
        for name, part in entry.parts.items():
            descendant = Entry.model_construct(class_name=part.class_name, material=part.material)
            yield f"{key}[{index}].parts.{name}", descendant
        yield from iter_entries(entry.children, f"{key}[{index}].children")
        yield from iter_entries(entry.one_of, f"{key}[{index}].one_of")


class LabelSettings(Section):
    box: Literal["visible", "full"] = "visible"
    """`visible` bounds the visible pixels; `full` is the amodal box of the whole object, clipped to
    the image."""
    min_visible: UnitInterval = 0.1
    """Objects with a smaller visible fraction get no label, unless they reach `keep_area`."""
    keep_area: UnitInterval | None = 0.01
    """An object that covers this fraction of the image is labelled, however occluded or truncated
    it is. In a scene that sets `min_visible`, the default is null, which disables this."""
    min_size: float = Field(default=5, ge=0)
    """Objects get no label if the longer side of their visible box is under this many pixels."""
    min_contrast: int = Field(default=8, ge=0, le=127)
    """An object gets no label if both it and its surroundings are within this many 8-bit levels of
    black, or of white."""
    min_transmittance: float = Field(default=0.12, gt=0, le=1)
    """Objects behind transparent surfaces are visible if these transmit at least this fraction of
    the light. With 1, glass and translucent objects are occluders."""

    @model_validator(mode="before")
    @classmethod
    def _make_stated_min_visible_strict(cls, values: Any) -> Any:
        if isinstance(values, dict) and "min_visible" in values:
            return {"keep_area": None} | values
        return values


class Scene(Section):
    """A synth scene. Lengths are metres, angles are degrees and Z is up."""

    objects: list[Entry] = Field(min_length=1)
    """The objects in the scene."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The random seed."""
    frames: int = Field(default=2000, ge=1, le=10_000_000)
    """The number of frames in the whole run, over all shards."""
    validation: float = Field(default=0.2, ge=0, le=0.5)
    """The fraction of frames in the validation split."""
    quality: Quality = "standard"
    """`standard` for training, `high` for presentation, `paper` for default Cycles at 32
    samples."""
    samples: int | None = Field(default=None, ge=1, le=4096)
    """Samples per pixel. Overrides the count of `quality`. `standard` uses 1, and more in frames
    with shiny (2), thin (4), or glass or translucent models (8)."""
    format: Literal["png", "jpeg"] = "png"
    """The image file format."""
    depth: bool = False
    """Also store each frame's metric depth, which the BOP export includes."""
    environment: Environment | None = Environment()
    """`plain` gives uniform white light with no floor and no jitter. The default is randomised."""
    camera: CameraSettings = CameraSettings()
    """Lens and viewpoints."""
    labels: LabelSettings = LabelSettings()
    """The box type, and the thresholds for labelling an object."""

    @property
    def class_names(self) -> list[str]:
        names = (entry.class_name for _, entry in iter_entries(self.objects))
        return list(dict.fromkeys(name for name in names if name is not None))

    @field_validator(
        "environment", mode="before", json_schema_input_type=Literal["plain"] | Environment
    )
    @classmethod
    def _parse_environment(cls, value: Any) -> Any:
        if value == "plain":
            return None
        if not isinstance(value, dict | Environment):
            raise ValueError(
                f"got {reprlib.repr(value)}; expected 'plain', or keys such as 'exposure'"
            )
        return value

    @model_validator(mode="after")
    def _validate_objects(self) -> Self:
        if not self.class_names:
            raise ValueError("objects: none has a 'class', so nothing gets a label: add one")
        model_count = sum(entry.max_model_count for entry in self.objects)
        if model_count > MAX_COPIES:
            raise ValueError(
                f"objects: a frame may hold {MAX_COPIES} models, got {model_count}: lower 'count'"
            )
        return self


def build_json_schema() -> dict[str, Any]:
    """Return the JSON schema with which editors complete and validate scene files."""
    schema = Scene.model_json_schema()
    del schema["properties"]["environment"]["default"]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
