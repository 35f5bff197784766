"""The `camera` section of the scene schema."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, GetJsonSchemaHandler, model_validator

from synth.core.camera import Lens, normalise_distortion
from synth.core.geometry import Floats, Pinhole, make_look_at_pose
from synth.imaging.calibration_io import Calibration, read_calibration
from synth.scene.fields import Angle, Length, Point, Range, Section, UnitInterval
from synth.utils.errors import SynthError

MAX_MEGAPIXELS = 40
_CONFLICTING_KEYS = {
    "intrinsics": ("fov",),
    "calibration": ("fov", "intrinsics"),
    "position": ("orbit",),
    "pose": ("position", "look_at", "up", "orbit"),
}


def _is_off(value: Any) -> bool:
    return str(value).lower() in ("off", "false", "no", "none")


def _replace_off_with_zero(value: Any) -> Any:
    return 0 if _is_off(value) else value


def _coerce_to_list(value: Any) -> Any:
    return () if _is_off(value) else value if isinstance(value, list | tuple) else [value]


class _AllowOff:
    """Extends a field's JSON schema to accept `off`."""

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> Any:
        return {"anyOf": [handler(core_schema), {"enum": ["off", False]}]}


_OFF_IS_ZERO = BeforeValidator(_replace_off_with_zero)
Blur = Annotated[Range[Annotated[float, Field(ge=0, le=50)]], _OFF_IS_ZERO, _AllowOff()]
Noise = Annotated[Range[Annotated[float, Field(ge=0, le=64)]], _OFF_IS_ZERO, _AllowOff()]
WhiteBalance = Annotated[Range[Annotated[float, Field(ge=-2, le=2)]], _OFF_IS_ZERO, _AllowOff()]
Sharpening = Annotated[Range[Annotated[float, Field(ge=0, le=4)]], _OFF_IS_ZERO, _AllowOff()]
Coefficients = Annotated[
    tuple[float, ...],
    BeforeValidator(_coerce_to_list),
    AfterValidator(normalise_distortion),
    _AllowOff(),
]


class EffectSettings(Section):
    """Lens and sensor effects. Each effect, or the whole section, can be `off`.
    With `environment: plain`, only the effects that the scene sets are enabled.
    """

    distortion: Coefficients = ()
    """OpenCV's k1, k2, p1, p2, k3 and optionally k4 to k6. Overrides those of `calibration`."""
    defocus: Blur = (0, 1)
    """The sigma of a Gaussian blur, in thousandths of the image's longer side."""
    motion_blur: Blur = (1, 5)
    """The length of a linear blur in a random direction, in thousandths of the image's longer
    side."""
    motion_chance: UnitInterval = 0.25
    """The probability that a frame has motion blur."""
    noise: Noise = (0.5, 4)
    """The standard deviation of the sensor noise, in 8-bit levels."""
    white_balance: WhiteBalance = (-0.15, 0.15)
    """The gain of red, and the loss of blue, in stops. It is limited if two classes have similar
    colours."""
    sharpening: Sharpening = (0, 0.8)
    """The strength of an unsharp mask with a radius of one pixel."""

    def disable_unset_effects(self) -> Self:
        """Return a copy in which every effect that the scene does not set is off."""
        return self.model_validate(_make_disabled_effects() | self.model_dump(exclude_unset=True))

    @model_validator(mode="before")
    @classmethod
    def _expand_off(cls, value: Any) -> Any:
        return _make_disabled_effects() if value is not None and _is_off(value) else value


def _make_disabled_effects() -> dict[str, str]:
    return dict.fromkeys(EffectSettings.model_fields.keys() - {"motion_chance"}, "off")


class Orbit(Section):
    """Viewpoints on rings around the target. Each ring has its own elevation, radius and roll."""

    radius: Range[Length] | None = None
    """The distance from the target. By default, `fill` determines it."""
    fill: Range[Annotated[float, Field(ge=0.01, le=4)]] | None = None
    """The fraction of the image's shorter side that the subject spans. The subject is one scattered
    object, by default at 0.08 to 0.9. If objects have a `position` or the scene is plain, it is the
    bounding sphere of all labelled objects, by default at 0.4 to 0.95."""
    elevation: Range[Annotated[float, Field(ge=-90, le=90)]] = (10, 80)
    """Angle above the horizon."""
    azimuth: Range[Angle] = (0, 360)
    """The arc that each ring covers, from +X towards +Y."""
    roll: Range[Annotated[float, Field(ge=-180, le=180)]] = (-10, 10)
    """Rotation about the optical axis."""
    off_centre: UnitInterval = 0.8
    """The maximum offset of the target from the image's centre, as a fraction of the margin around
    the subject."""
    steps: int = Field(default=360, ge=1, le=100_000)
    """The number of views in each ring."""
    rings: int = Field(default=100, ge=2, le=100_000)
    """The number of rings in one pass. Frames beyond `rings` times `steps` use new rings between
    these."""

    @model_validator(mode="after")
    def _validate_distance(self) -> Self:
        if self.radius and self.fill:
            raise ValueError("'radius' and 'fill' both set the distance: remove one")
        return self


def _validate_pixel_count(resolution: tuple[int, int]) -> tuple[int, int]:
    if math.prod(resolution) > MAX_MEGAPIXELS * 1e6:
        raise ValueError(
            f"use at most {MAX_MEGAPIXELS} megapixels; got {resolution[0]}x{resolution[1]}"
        )
    return resolution


Side = Annotated[int, Field(ge=16, le=8192)]
Resolution = Annotated[tuple[Side, Side], AfterValidator(_validate_pixel_count)]
FocalLength = Annotated[float, Field(ge=1, le=1e6)]


class Intrinsics(Section):
    """Pinhole intrinsics in pixels at `resolution`, in OpenCV's convention."""

    fx: FocalLength
    """Horizontal focal length."""
    fy: FocalLength
    """Vertical focal length."""
    cx: float
    """The principal point's column; the first pixel's centre is 0."""
    cy: float
    """The principal point's row."""


class CameraSettings(Section):
    resolution: Resolution = (640, 480)
    """Width and height in pixels."""
    fov: float = Field(default=60, ge=0.5, le=160)
    """Horizontal field of view."""
    intrinsics: Intrinsics | None = None
    """A real camera's intrinsics. Replaces `fov`."""
    calibration: str | None = None
    """An OpenCV or ROS calibration file, relative to the scene file. It sets the intrinsics, the
    distortion and, unless the scene sets one with the same aspect ratio, the resolution."""
    pose: Literal["calibration"] | None = None
    """Fixes the camera at the pose that `synth calibrate` estimated. The origin is the board's
    centre."""
    position: Point | None = None
    """Fixes the camera at this position. Replaces `orbit`."""
    look_at: Point | None = None
    """The target point. By default, the centre of each frame's labelled objects."""
    up: Point | None = None
    """The up vector of a fixed camera. By default, the camera is upright."""
    orbit: Orbit = Orbit()
    """The distribution of viewpoints around the target."""
    effects: Annotated[EffectSettings, _AllowOff()] = EffectSettings()
    """Distortion, blur, noise, white balance and sharpening."""

    @property
    def pinhole(self) -> Pinhole:
        width, height = self.resolution
        if self.intrinsics:
            return Pinhole(width, height, **self.intrinsics.model_dump())
        focal_px = width / 2 / math.tan(math.radians(self.fov) / 2)
        return Pinhole(width, height, focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)

    def compute_fixed_pose(self, target: Floats) -> Floats:
        """Return `world_from_cam` at `position`. In a vertical view, +X points right."""
        assert self.position
        forward = target - self.position
        if not forward.any():
            forward = np.array([0.0, 1.0, 0.0])
        up_candidates = (self.up or (0, 0, 1), (0, 0, 1), (0, -forward[2], 0))
        up = next(up for up in up_candidates if np.cross(forward, up).any())
        return make_look_at_pose(self.position, self.position + forward, up)

    def resize(self, resolution: tuple[int, int]) -> Self:
        """Return the settings for the same field of view at another `resolution`."""
        if resolution == self.resolution:
            return self  # scaling by 1 can change the last bit of cx, and with it `run_id`
        intrinsics = None
        if self.intrinsics:
            scaled = self.pinhole.resize(*resolution)
            intrinsics = Intrinsics(fx=scaled.fx, fy=scaled.fy, cx=scaled.cx, cy=scaled.cy)
        return self.model_copy(update={"resolution": resolution, "intrinsics": intrinsics})

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        for key, conflicts in _CONFLICTING_KEYS.items():
            for conflict in conflicts:
                if (
                    getattr(self, key)
                    and getattr(self, conflict)
                    and conflict in self.model_fields_set
                ):
                    raise ValueError(f"'{key}' and '{conflict}' exclude each other: remove one")
        for key, required in (("pose", "calibration"), ("up", "position")):
            if getattr(self, key) and not getattr(self, required):
                raise ValueError(f"'{key}' needs '{required}': add that, or remove '{key}'")
        up_component: Any = self.up
        if self.up and self.look_at and self.position:
            up_component = np.cross(np.subtract(self.look_at, self.position), self.up)
        if self.up and not np.any(up_component):
            raise ValueError(
                f"'up' is {list(self.up)}, which is zero or parallel to the line of sight: give a "
                "direction perpendicular to it"
            )
        if self.position and self.position == self.look_at:
            raise ValueError("'position' equals 'look_at': move the camera away from its target")
        intrinsics = self.intrinsics
        width, height = self.resolution
        if intrinsics and not (-0.5 <= intrinsics.cx <= width and -0.5 <= intrinsics.cy <= height):
            raise ValueError(
                f"'intrinsics' put the principal point ({intrinsics.cx:g}, {intrinsics.cy:g}) "
                f"outside the {width}x{height} image: set 'resolution' to the calibrated size"
            )
        if intrinsics and intrinsics.fx < width / 12:
            raise ValueError(
                f"'intrinsics' with fx {intrinsics.fx:g} give a field of view over 160 degrees: "
                "give fx and fy in pixels, not mm"
            )
        if not self.calibration and not Lens(self.pinhole, self.effects.distortion).is_plausible:
            raise ValueError(
                f"the distortion {list(self.effects.distortion)} is not invertible within the "
                "image: check the order k1, k2, p1, p2, k3, or calibrate again with the board in "
                "the image's corners"
            )
        return self


def _derive_pose_keys(calibration: Calibration) -> dict[str, Any]:
    """Return the `position`, `look_at` and `up` that reproduce the calibration's pose."""
    if calibration.cam_from_world is None:
        raise SynthError(
            f"{calibration.path} has no 'cam_from_world', which 'pose' requires. Create it with "
            "`synth calibrate`, or give 'position' and 'look_at' in place of 'pose'."
        )
    _, down, forward, position = np.linalg.inv(calibration.cam_from_world)[:3].T
    # Scattered objects surround the target, so it is where the optical axis meets Z = 0.
    faces_ground = position[2] * forward[2] < 0 and abs(forward[2]) > 0.1
    distance = -position[2] / forward[2] if faces_ground else np.linalg.norm(position) or 1
    vectors = {"position": position, "look_at": position + distance * forward, "up": -down}
    return {key: (vector.round(7) + 0.0).tolist() for key, vector in vectors.items()}


def resolve_calibration(camera: CameraSettings, scene_directory: Path) -> dict[str, Any]:
    """Return the keys of `camera`, with `calibration` and `pose` replaced by the file's values."""
    assert camera.calibration is not None
    calibration = read_calibration(scene_directory / camera.calibration.replace("\\", "/"))
    keys = camera.model_dump(exclude_unset=True, exclude={"calibration", "pose"})
    resolution = keys.get("resolution", calibration.resolution)
    if resolution is None:
        raise SynthError(
            f"{calibration.path} does not state its image size. "
            "Set camera.resolution to the size that the camera was calibrated at."
        )
    lens = calibration.create_lens(resolution)
    keys["resolution"] = resolution
    keys["intrinsics"] = {name: getattr(lens.pinhole, name) for name in ("fx", "fy", "cx", "cy")}
    keys["effects"] = {"distortion": lens.distortion} | keys.get("effects", {})
    return keys | _derive_pose_keys(calibration) if camera.pose else keys
