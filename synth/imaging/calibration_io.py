"""Camera calibrations, as OpenCV (YAML, XML, JSON) and ROS save them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from augment.bounded_parsing import BoundedLoader, parse_xml, read_limited_bytes, suggest_yaml_fix
from synth.core.camera import Lens, normalise_distortion
from synth.core.geometry import Floats, Pinhole
from synth.utils.errors import SynthError

FORMAT_VERSION = 1
MAX_MEGABYTES = 4

# Keys as `_normalise_name` leaves them. OpenCV fixes no names, so these are the common ones.
_MATRIX_KEYS = ("cameramatrix", "k", "mtx", "intrinsicmatrix", "intrinsics", "intrinsic")
_SIZE_KEYS = ("imagesize", "resolution", "cameraresolution")
_DISTORTION_KEY = re.compile(
    r"d|kc|(lens|camera)?dist(ortions?)?(co?eff?(icient)?s?|param(eter)?s?|matrix|vector)?"
)
_COEFFICIENT_KEYS = (  # in OpenCV's order
    *("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6"),
    *("s1", "s2", "s3", "s4", "taux", "tauy"),
)
_DISTORTION_LIKE_KEY = re.compile(r"dist(?!ance)|coef|radial|tangential|kappa|poly|^[dkp]\d$")
_POSE_OR_ERROR_KEY = re.compile(r"rot|quat|orient|err|^q")
_COEFFICIENT_COUNTS = (4, 5, 8, 14)  # not 12, the size of a projection matrix
# Keys whose two or three small numbers are not radial coefficients.
_GEOMETRY_KEY = re.compile(
    r"^[rtc]\d?$|vec|trans|pos|origin|xyz|rpy|euler|angle|offset|baseline|size|pixel|sensor|scale"
    r"|cent(re|er)|principal|focal|fov|range|gain|board|square|marker|distance"
)
_HARDWARE_KEY = re.compile(r"model(name)?|camera(model|type)|lenstype")
_MODEL_KEY = re.compile(r"(dist|distortion|lens|projection|camera)(model|type)|model(type|name)?")
_LENS_SECTION_KEY = re.compile(r"^$|dist|lens|intrinsic|cam")
_NAME_KEY = re.compile(r"name|id$|path|file|topic|comment|description|note")
_PINHOLE_MODELS = (
    *("", "none", "pinhole", "perspective", "standard", "opencv", "fullopencv", "plumbbob"),
    *("rational", "rationalpolynomial", "radtan", "radialtangential", "pinholeradtan"),
    *("brown", "brownconrady"),
)
# RealSense's models, which equal a pinhole only when every coefficient is 0.
_ZERO_ONLY_MODELS = ("inversebrownconrady", "modifiedbrownconrady")
_FISHEYE_MODEL = re.compile(r"fisheye|equidistant|kannala|^(pinhole)?equi$|^kb\d$")
_OMNIDIRECTIONAL_MODEL = re.compile(
    r"omnidir|^omni(radtan|none)?$|^mei$|scaramuzza|doublesphere|^e?ucm$"
)
_OTHER_MODEL = re.compile(
    r"^(ds|fov|atan|division|ftheta|unified|spherical)$|thinprism|tilted|equirect|cahvor|ocam$"
)
_FALSE_VALUES = ("", "0", "false", "no", "off", "none", "null")
# OpenCV's first line and its comments in JSON are not YAML.
_NOT_YAML = re.compile(r"^[ \t]*(%YAML|//).*$", re.MULTILINE)
_ASPECT_TOLERANCE = 0.01
_MAX_SKEW_PER_FOCAL = 1e-3
# Offsets of the principal point from the image's centre, as fractions of the image's size.
_CENTRED_OFFSET, _OFF_CENTRE_OFFSET = 0.05, 0.1

Fields = dict[str, Any]
Intrinsics = tuple[float, float, float, float]  # fx, fy, cx, cy


@dataclass(frozen=True)
class Calibration:
    """A camera as it delivers images: after any region of interest and binning."""

    path: Path
    intrinsics: Intrinsics
    resolution: tuple[int, int] | None  # not every file states it
    distortion: tuple[float, ...] | None
    cam_from_world: Floats | None

    def create_lens(self, size_wh: tuple[int, int]) -> Lens:
        """Return the lens scaled to `size_wh`, which must have the calibrated aspect ratio."""
        width, height = self.resolution or size_wh
        if abs(size_wh[0] * height / (size_wh[1] * width) - 1) > _ASPECT_TOLERANCE:
            raise SynthError(
                f"{self.path} is for {width}x{height} images, but {size_wh[0]}x{size_wh[1]} has "
                "another aspect ratio, for which cameras crop. Use the calibrated aspect ratio, or "
                "calibrate at this size."
            )
        pinhole = Pinhole(width, height, *self.intrinsics)
        if not self.resolution and (pinhole.cx > width or pinhole.cy > height):
            raise SynthError(
                f"{self.path} has its principal point ({pinhole.cx:g}, {pinhole.cy:g}) outside a "
                f"{width}x{height} image. Add the calibrated 'image_width' and 'image_height'."
            )
        if (width, height) != tuple(size_wh):
            pinhole = pinhole.resize(*size_wh)
        return Lens(pinhole, self.distortion or ())


def _normalise_name(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def _convert_xml(element: ElementTree.Element) -> Any:
    children = {child.tag: _convert_xml(child) for child in element if child.tag != "_"}
    items = [_convert_xml(child) for child in element if child.tag == "_"]  # OpenCV's sequences
    return children or items or (element.text or "").strip()


def _convert_yaml(node: yaml.Node) -> Any:
    """Return the node's content as text, ignoring tags such as `!!opencv-matrix`."""
    if isinstance(node, yaml.SequenceNode):
        return [_convert_yaml(child) for child in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    fields: Fields = {}
    for key, child in node.value:
        value = _convert_yaml(child)
        if fields.setdefault(str(key.value), value) != value:
            raise ValueError(f"'{key.value}' appears twice, with different values")
    merged = fields.pop("<<", [])
    for base in merged if isinstance(merged, list) else [merged]:
        if isinstance(base, dict):
            fields = base | fields
    return fields


def _parse_fields(content: bytes) -> Fields:
    """Return the file's top-level mapping, with all values as text."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    if text.lstrip().startswith("<"):
        tree = _convert_xml(parse_xml(text.lstrip()))
    else:  # `ros2 topic echo` writes one document after another
        nodes = yaml.compose_all(_NOT_YAML.sub("", text).replace("\t", " "), BoundedLoader)
        tree = next(filter(None, map(_convert_yaml, nodes)), None)
    return tree if isinstance(tree, dict) else {}


def _iter_fields(value: Any, parent_key: str = "") -> Iterator[tuple[str, str, Any]]:
    """Yield the parent's key, the key and the value of each field, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_fields(item, parent_key)
    elif isinstance(value, dict):
        for key, child in value.items():
            yield parent_key, key, child
            yield from _iter_fields(child, key)


def _find_key(fields: Fields, *names: str) -> str | None:
    """Return the file's spelling of the first of the normalised `names` that it has."""
    return next((key for name in names for key in fields if _normalise_name(key) == name), None)


def _parse_numbers(value: Any) -> Floats | None:
    """Return a matrix, list or number as a flat array, or None if it holds anything else."""
    if isinstance(value, dict):
        value = value.get("data")
    try:
        numbers = np.array(value.split() if isinstance(value, str) else value, float).ravel()
    except ValueError, TypeError:
        return None
    return numbers if np.isfinite(numbers).all() else None


def _read_numbers(fields: Fields, *names: str) -> Floats | None:
    """Return the first of `names` that the file has as a flat array, or None if it has none."""
    if (key := _find_key(fields, *names)) is None:
        return None
    if (numbers := _parse_numbers(fields[key])) is None:
        raise ValueError(f"'{key}' has a non-numeric value")
    return numbers


def _read_integer(fields: Fields, name: str) -> int:
    """Return a non-negative integer, or 0 if the key is absent."""
    numbers = _read_numbers(fields, name)
    if numbers is None:
        return 0
    if len(numbers) != 1 or numbers[0] < 0 or numbers[0] % 1:
        raise ValueError(f"'{_find_key(fields, name)}' is not a non-negative integer")
    return int(numbers[0])


def _read_intrinsics(fields: Fields) -> Intrinsics:
    matrix = _read_numbers(fields, *_MATRIX_KEYS)
    if matrix is None or len(matrix) != 9:
        raise ValueError("it has no 3x3 'camera_matrix' or 'K'")
    fx, skew, cx, _, fy, cy, *last_row = matrix.tolist()
    if min(fx, fy) <= 0:
        raise ValueError("its focal length is not positive, as when a camera is uncalibrated")
    if last_row != [0, 0, 1]:
        raise ValueError("its camera matrix does not end in 0, 0, 1, so it may be transposed")
    if abs(skew) > _MAX_SKEW_PER_FOCAL * fx:
        raise ValueError("its camera matrix has skew, which is not supported")
    return fx, fy, cx, cy


def _read_resolution(fields: Fields, intrinsics: Intrinsics) -> tuple[int, int] | None:
    width = _read_numbers(fields, "imagewidth", "width")
    height = _read_numbers(fields, "imageheight", "height")
    if width is not None and height is not None:
        size = np.r_[width, height]
    elif (listed_size := _read_numbers(fields, *_SIZE_KEYS)) is not None:
        size = listed_size
    else:
        return None
    if len(size) != 2 or min(size) < 1 or (size % 1).any():
        raise ValueError("its image size is not a width and a height")
    offset, swapped_offset = (abs(intrinsics[2:] / wh - 0.5).max() for wh in (size, size[::-1]))
    if offset > _OFF_CENTRE_OFFSET and swapped_offset < _CENTRED_OFFSET:
        raise ValueError(
            f"its image size is {size[0]:g}x{size[1]:g}, but its principal point is at the centre "
            f"of {size[1]:g}x{size[0]:g}: write the width first"
        )
    return int(size[0]), int(size[1])


def _apply_roi_and_binning(
    fields: Fields, intrinsics: Intrinsics, resolution: tuple[int, int] | None
) -> tuple[Intrinsics, tuple[int, int] | None]:
    """Convert a ROS CameraInfo from the full sensor to the images that the camera delivers."""
    roi = fields.get(_find_key(fields, "roi") or "")
    # A list, or x, y, w and h, is the valid area from cv2.getOptimalNewCameraMatrix.
    if not isinstance(roi, dict) or roi.keys() == {"x", "y", "w", "h"}:
        roi = {}
    for key in roi:
        if _normalise_name(key) not in ("xoffset", "yoffset", "width", "height", "dorectify"):
            raise ValueError(f"'roi' has '{key}'; expected x_offset, y_offset, width and height")
    offset_xy = np.array([_read_integer(roi, name) for name in ("xoffset", "yoffset")])
    roi_wh = np.array([_read_integer(roi, name) for name in ("width", "height")])
    binning_xy = np.maximum([_read_integer(fields, name) for name in ("binningx", "binningy")], 1)
    if not (offset_xy.any() or roi_wh.any() or (binning_xy > 1).any()):
        return intrinsics, resolution
    if resolution is None:
        raise ValueError("it has 'roi' or binning, but not the sensor's 'width' and 'height'")
    roi_wh = np.where(roi_wh, roi_wh, resolution)  # in ROS, 0 means the full sensor
    if (offset_xy + roi_wh > resolution).any() or (roi_wh < binning_xy).any():
        raise ValueError(
            f"its 'roi' of {roi_wh[0]}x{roi_wh[1]} at ({offset_xy[0]}, {offset_xy[1]}), with "
            f"binning {binning_xy[0]}x{binning_xy[1]}, does not fit the "
            f"{resolution[0]}x{resolution[1]} sensor"
        )
    fx, fy = (intrinsics[:2] / binning_xy).tolist()
    # Binning scales about the first pixel's corner, which lies at -0.5.
    cx, cy = ((intrinsics[2:] - offset_xy + 0.5) / binning_xy - 0.5).tolist()
    width, height = (roi_wh // binning_xy).tolist()
    return (fx, fy, cx, cy), (width, height)


def _is_model_key(name: str, parent_name: str) -> bool:
    """Return whether a key names the lens model. One under `board`, say, does not."""
    if name == "type":
        return "dist" in parent_name
    return bool(_MODEL_KEY.fullmatch(name) and _LENS_SECTION_KEY.search(parent_name))


def _read_model_names(fields: Fields) -> list[str]:
    """Return the pinhole models that the file declares. Raises ValueError for any other model."""
    model_names = []
    for parent_key, key, value in _iter_fields(fields):
        name = _normalise_name(key)
        if name == "xi" and np.any(_parse_numbers(value)):
            raise ValueError(f"'{key}' belongs to an omnidirectional model, which is not supported")
        if not isinstance(value, str):
            continue
        model_name = _normalise_name(value)
        is_model_key = _is_model_key(name, _normalise_name(parent_key))
        is_label = not is_model_key and _NAME_KEY.search(name)
        if "fisheye" in name:
            if model_name in _FALSE_VALUES:
                model_names.append("pinhole")
                continue
            model_name = "fisheye"
        if _FISHEYE_MODEL.search(model_name) and not is_label:
            raise ValueError(f"'{key}: {value}' is a fisheye model, which is not supported")
        if _HARDWARE_KEY.fullmatch(name) and "dist" not in _normalise_name(parent_key):
            is_unsupported = is_model_key and bool(_OTHER_MODEL.search(model_name))
        else:
            is_unsupported = is_model_key
        if is_model_key and model_name in (*_PINHOLE_MODELS, *_ZERO_ONLY_MODELS):
            model_names.append(model_name)
        elif is_unsupported or (_OMNIDIRECTIONAL_MODEL.search(model_name) and not is_label):
            raise ValueError(
                f"'{key}: {value}' is not a supported lens model; expected pinhole, plumb_bob or "
                "rational_polynomial (remove the key if it names the hardware)"
            )
    return model_names


def _read_named_coefficients(fields: Fields) -> dict[str, float]:
    """Return the scalars named k1, p1 and so on. A stereo pair's K1 and P1 are matrices."""
    coefficients = {}
    for key, value in fields.items():
        name = _normalise_name(key)
        if name in _COEFFICIENT_KEYS and isinstance(value, str):
            numbers = _parse_numbers(value)
            if numbers is None or len(numbers) != 1:
                raise ValueError(f"'{key}' is '{value}'; expected one number")
            coefficients[name] = float(numbers[0])
    if coefficients.get("k4") and "k5" not in coefficients:
        raise ValueError("'k4' without 'k5' and 'k6' is a fisheye model, which is not supported")
    return coefficients


def _resembles_distortion(name: str, numbers: Floats) -> bool:
    """Return whether `numbers`, under the unknown key `name`, are plausible coefficients."""
    if len(numbers) in (2, 3):
        return bool(0 < abs(numbers[0]) < 1 and not _GEOMETRY_KEY.search(name))
    if len(numbers) not in _COEFFICIENT_COUNTS or not numbers.any():
        return False
    # Only the tangential terms are always small: k2, k3 and a rational model's k1 are unbounded.
    max_tangential = abs(numbers[2:4]).max()
    is_tangential_small = max_tangential < 0.1 and (max_tangential > 0 or abs(numbers[0]) < 2)
    return bool(is_tangential_small or abs(numbers).max() < 2)


def _reject_unread_distortion(fields: Fields, read_keys: set[str]) -> None:
    """Raise ValueError if a key outside `read_keys` seems to hold distortion coefficients."""
    for _, key, value in _iter_fields(fields):
        name = _normalise_name(key)
        numbers = _parse_numbers(value)
        if key in read_keys or name == "data" or _POSE_OR_ERROR_KEY.search(name):
            continue
        if numbers is None:
            is_distortion = isinstance(value, dict) and "dist" in name.replace("distance", "")
        elif _DISTORTION_LIKE_KEY.search(name):
            is_distortion = bool(numbers.any())
        else:
            is_distortion = _resembles_distortion(name, numbers)
        if is_distortion:
            raise ValueError(
                f"'{key}' seems to hold distortion, and is not read: it should be named "
                "'distortion_coefficients' and hold k1, k2, p1, p2, k3"
            )


def _read_distortion(fields: Fields, model_names: list[str]) -> tuple[float, ...] | None:
    """Return OpenCV's coefficients, from a list or from keys such as `k1`."""
    listed: dict[str, list[float]] = {}
    sections = {"k1": fields}  # the mappings that may name each coefficient
    for key, value in fields.items():
        if not _DISTORTION_KEY.fullmatch(_normalise_name(key)):
            continue
        if isinstance(value, dict) and "data" not in value:
            sections[key] = value
        elif (numbers := _parse_numbers(value)) is None:
            raise ValueError(f"'{key}' has a non-numeric value")
        elif len(numbers):
            listed[key] = numbers.tolist()
    for key, values in listed.items():
        if len(values) == 4 and any(values) and not any(model_names):
            raise ValueError(
                f"'{key}' has four coefficients, as OpenCV's fisheye model has, which is not "
                "supported. If they are k1, k2, p1, p2, add 'distortion_model: plumb_bob'"
            )
    read_keys = set()
    named: dict[str, list[float]] = {}
    for key, section in sections.items():
        if coefficients := _read_named_coefficients(section):
            named[key] = [coefficients.get(name, 0.0) for name in _COEFFICIENT_KEYS]
            read_keys |= {key, *(key for key in section if _normalise_name(key) in coefficients)}
    if not listed:
        _reject_unread_distortion(fields, read_keys)
    candidates = {key: normalise_distortion(values) for key, values in (listed | named).items()}
    if len(set(candidates.values())) > 1:
        raise ValueError(f"{' and '.join(map(repr, candidates))} give different distortions")
    distortion = next(iter(candidates.values()), ())
    if distortion and not set(model_names).isdisjoint(_ZERO_ONLY_MODELS):
        raise ValueError("RealSense's inverse and modified Brown-Conrady models are not supported")
    return distortion or None


def _read_pose(fields: Fields) -> Floats | None:
    numbers = _read_numbers(fields, "camfromworld")
    if numbers is None:
        return None
    if len(numbers) == 16:
        rotation = numbers.reshape(4, 4)[:3, :3]
        is_rotation = np.allclose(rotation @ rotation.T, np.eye(3), atol=1e-3)
        if is_rotation and np.linalg.det(rotation) > 0 and np.allclose(numbers[12:], [0, 0, 0, 1]):
            return numbers.reshape(4, 4)
    raise ValueError("'cam_from_world' is not a 4x4 rigid transform")


def read_calibration(path: Path) -> Calibration:
    """Read a calibration file. Raises `SynthError` rather than ignore any part of its lens."""
    if not path.is_file():
        raise SynthError(f"{path}: no such calibration file. Create one with `synth calibrate`.")
    try:
        fields = _parse_fields(read_limited_bytes(path, MAX_MEGABYTES))
        if _read_integer(fields, "synthformatversion") > FORMAT_VERSION:
            raise SynthError(f"{path} was written by a newer synth. Upgrade synth to open it.")
        model_names = _read_model_names(fields)
        intrinsics = _read_intrinsics(fields)
        resolution = _read_resolution(fields, intrinsics)
        intrinsics, resolution = _apply_roi_and_binning(fields, intrinsics, resolution)
        distortion = _read_distortion(fields, model_names)
        return Calibration(path, intrinsics, resolution, distortion, _read_pose(fields))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SynthError(
            f"{path} is not valid YAML or JSON{line}: {error.problem}. {suggest_yaml_fix(error)}"
        ) from None
    except yaml.YAMLError, ElementTree.ParseError:
        reason = "it is not valid YAML, XML or JSON"
    except ValueError as error:
        reason = str(error)
    raise SynthError(
        f"{path} cannot be used as a calibration: {reason}. "
        "Name a file from OpenCV or ROS, or make one with `synth calibrate`."
    )
