"""`synth.calibrate`: camera intrinsics, distortion and pose from photos of a calibration board."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from synth.core.camera import Lens, normalise_distortion
from synth.core.geometry import Floats, Pinhole, Pixels, make_translation
from synth.imaging.calibration_io import FORMAT_VERSION
from synth.imaging.image_io import ImageReadError, read_header, read_image
from synth.imaging.video import find_media_sources
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError
from synth.utils.filesystem import write_atomically
from synth.utils.output_paths import validate_output_file
from synth.utils.progress import NULL_PROGRESS, Progress

SQUARE_MM = 25
MIN_PHOTO_COUNT = 4
MAX_PHOTO_COUNT = 60

_SQUARE_COUNT_XY = (10, 7)
_MARKER_PER_SQUARE = 0.7
_PAGE_MM = (279, 210)  # fits both A4 and Letter
_PX_PER_MM = 20

_DETECTION_SIDE_PX = 1600
_MIN_CORNER_COUNT = 8
_WINDOW_PER_SQUARE = 0.12  # keeps the refinement window inside a marker's white margin
_SUBPIXEL_CRITERIA = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 40, 0.005)
_QUARTER_TURNS_BY_EXIF_ORIENTATION = {3: 2, 6: -1, 8: 1}

# In order of coefficient count. Extra coefficients overfit and diverge in the image corners, so a
# model is selected only if it reduces the error to `_MAX_ERROR_RATIO` of the simpler model's.
_DISTORTION_MODEL_FLAGS = (
    cv2.CALIB_FIX_K2 | cv2.CALIB_FIX_K3,
    cv2.CALIB_FIX_K3,
    0,
    cv2.CALIB_RATIONAL_MODEL,
)
_MAX_ERROR_RATIO = 0.97
_MIN_TILT_DEG = 12
_OUTLIER_ERROR_PER_MEDIAN = 3
_MAX_ERROR_PER_SIDE = 1e-3
_MIN_COVERAGE = 0.6

_CHECKSUM_PLACEHOLDER = "sha256_" + "0" * 16
_CHECKSUM_PATTERN = re.compile(rb"sha256_[0-9a-f]{16}")


@dataclass(frozen=True)
class BoardCorners:
    object_points: Floats  # (n, 3), in squares
    image_points: Floats  # (n, 2), with pixel centres at integer coordinates
    image_size_wh: tuple[int, int]


@dataclass(frozen=True)
class LensFit:
    lens: Lens
    error_px: float  # RMS reprojection error
    view_errors_px: Floats
    cam_from_board: list[Floats]  # one pose per view, with translations in squares


@dataclass(frozen=True)
class CalibrationResult:
    file: Path
    lens: Lens
    cam_from_world: Floats  # board frame to camera frame in `pose_photo`, in metres
    pose_photo: Path
    error_px: float  # RMS reprojection error
    photos: list[Path]  # the photos used in the fit

    @property
    def position_m(self) -> Floats:
        return np.asarray(np.linalg.inv(self.cam_from_world)[:3, 3])


def _create_charuco_board() -> cv2.aruco.CharucoBoard:
    dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)
    return cv2.aruco.CharucoBoard(_SQUARE_COUNT_XY, 1, _MARKER_PER_SQUARE, dictionary)


def render_board_page(image_format: str) -> bytes:
    """Encode a printable ChArUco board. Its markers identify corners in a partial view."""
    page = Image.new("L", [side * _PX_PER_MM for side in _PAGE_MM], "white")
    width, height = (count * SQUARE_MM * _PX_PER_MM for count in _SQUARE_COUNT_XY)
    left, top = (page.width - width) // 2, (page.height - height) // 2
    page.paste(Image.fromarray(_create_charuco_board().generateImage((width, height))), (left, top))
    draw = ImageDraw.Draw(page)
    font = ImageFont.load_default(3.5 * _PX_PER_MM)
    instructions = (
        f"Print at 100% and keep it flat. The pattern should be {_SQUARE_COUNT_XY[0] * SQUARE_MM} "
        "mm wide; if not, pass a tenth of its width as --square."
    )
    draw.text((page.width / 2, page.height - top / 2), instructions, font=font, anchor="mm")
    draw.text((page.width / 2, top / 2), "+Y", font=font, anchor="mm")
    draw.text((page.width - left / 2, page.height / 2), "+X", font=font, anchor="mm")
    dpi = 25.4 * _PX_PER_MM
    buffer = BytesIO()
    bilevel = page.convert("1", dither=Image.Dither.NONE)
    bilevel.save(buffer, image_format, dpi=(dpi, dpi), creationDate=None, modDate=None)
    return buffer.getvalue()


def _detect_corners(
    grey: Pixels, chessboard: tuple[int, int] | None
) -> tuple[Floats, Floats] | None:
    """Return `(n, 2)` grid coordinates from the board's centre and `(n, 2)` pixels, or None."""
    columns, rows = chessboard or (_SQUARE_COUNT_XY[0] - 1, _SQUARE_COUNT_XY[1] - 1)
    if chessboard:
        is_found, image_points = cv2.findChessboardCornersSB(grey, chessboard)
        corner_ids = np.arange(columns * rows if is_found else 0)
    else:
        parameters = cv2.aruco.CharucoParameters()
        parameters.minMarkers = 1
        detector = cv2.aruco.CharucoDetector(_create_charuco_board(), parameters)
        image_points, charuco_ids, _, _ = detector.detectBoard(grey)
        corner_ids = np.arange(0) if charuco_ids is None else np.ravel(charuco_ids)
    if len(corner_ids) < _MIN_CORNER_COUNT:
        return None
    x, y = corner_ids % columns - (columns - 1) / 2, (rows - 1) / 2 - corner_ids // columns
    return np.column_stack([x, y]), np.reshape(image_points, (-1, 2))


def find_corners(grey: Pixels, chessboard: tuple[int, int] | None) -> BoardCorners | None:
    """Return the board's corners with sub-pixel accuracy, or None if it is not detected.

    `chessboard` is a plain chessboard's inner corner counts, or None for the ChArUco board.
    """
    scale = min(1, _DETECTION_SIDE_PX / max(grey.shape))
    downscaled = cv2.resize(grey, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    if not (detection := _detect_corners(np.asarray(downscaled), chessboard)):
        return None
    grid_points, downscaled_points = detection
    coarse_points = (downscaled_points + 0.5) / scale - 0.5
    centred_points = grid_points - grid_points.mean(axis=0)
    if np.linalg.svd(centred_points, compute_uv=False)[1] < 1:
        return None  # collinear corners do not determine a plane
    distances_px = np.linalg.norm(coarse_points - coarse_points[:, None], axis=2)
    window_px = max(2, round(_WINDOW_PER_SQUARE * np.median(np.sort(distances_px)[:, 1])))
    refined_points = cv2.cornerSubPix(
        grey, coarse_points.astype(np.float32), (window_px, window_px), (-1, -1), _SUBPIXEL_CRITERIA
    )
    # OpenCV may list a chessboard's corners mirrored, which would put the camera below the board.
    image_from_grid = np.linalg.lstsq(centred_points, coarse_points, rcond=None)[0]
    grid_points[:, 1] *= -np.sign(np.linalg.det(image_from_grid))
    return BoardCorners(
        np.column_stack([grid_points, np.zeros(len(grid_points))]).astype(np.float32),
        np.reshape(refined_points, (-1, 2)),
        (grey.shape[1], grey.shape[0]),
    )


def _fit_distortion_model(views: Sequence[BoardCorners], model_flags: int) -> LensFit:
    size_wh = views[0].image_size_wh
    error_px, matrix, distortion, rotations, translations, _, _, view_errors_px = (
        cv2.calibrateCameraExtended(
            [view.object_points for view in views],
            [view.image_points for view in views],
            size_wh,
            np.eye(3),
            np.zeros(8),
            flags=model_flags | cv2.CALIB_USE_LU,
        )
    )
    poses = [make_translation(np.asarray(vector, float).ravel()) for vector in translations]
    for pose, rotation in zip(poses, rotations, strict=True):
        pose[:3, :3] = cv2.Rodrigues(rotation)[0]
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    lens = Lens(
        Pinhole(*size_wh, fx, fy, cx, cy), normalise_distortion(distortion.ravel().tolist())
    )
    return LensFit(lens, error_px, np.asarray(view_errors_px, float).ravel(), poses)


def _is_valid_lens(lens: Lens) -> bool:
    pinhole = lens.pinhole
    is_centre_in_image = 0 < pinhole.cx < pinhole.width and 0 < pinhole.cy < pinhole.height
    return is_centre_in_image and min(pinhole.fx, pinhole.fy) > 0 and lens.is_plausible


def _compute_max_tilt_deg(fit: LensFit) -> float:
    """Return the largest angle between the board's normals in any two views."""
    normals = np.array([pose[:3, 2] for pose in fit.cam_from_board])
    return float(np.degrees(np.arccos(min(1, (normals @ normals.T).min()))))


def fit_lens(views: Sequence[BoardCorners]) -> LensFit:
    """Fit the simplest adequate distortion model to `views`, which have one image size."""
    best_fit = None
    for model_flags in _DISTORTION_MODEL_FLAGS:
        fit = _fit_distortion_model(views, model_flags)
        if _is_valid_lens(fit.lens) and (
            best_fit is None or fit.error_px < _MAX_ERROR_RATIO * best_fit.error_px
        ):
            best_fit = fit
    hint = (
        "Add photos with the board tilted about 30 degrees in several directions, and in each "
        "corner of the frame."
    )
    if best_fit is None:
        raise SynthError(
            f"Calibration failed: no distortion model gave valid intrinsics for {len(views)} "
            f"photos. {hint}"
        )
    if (tilt_deg := _compute_max_tilt_deg(best_fit)) < _MIN_TILT_DEG:
        raise SynthError(
            f"Calibration is under-constrained: board orientations differ by {tilt_deg:.1f} "
            f"degrees; expected at least {_MIN_TILT_DEG}. {hint}"
        )
    return best_fit


def _find_photos(paths: Sequence[str | Path]) -> list[Path]:
    sources = [source for path in paths for source in find_media_sources(path)]
    photos = list(dict.fromkeys(source.image_path for source in sources if source.image_path))
    if not photos:
        raise SynthError(
            "photos contains no image file. Extract images from a video or a camera with "
            "`synth photos`."
        )
    return photos


def _read_quarter_turns(photo: Path) -> int:
    try:
        return _QUARTER_TURNS_BY_EXIF_ORIENTATION.get(read_header(photo).orientation, 0)
    except ImageReadError:
        return 0  # decoding reports the cause


def _detect_boards(
    photos: list[Path], chessboard: tuple[int, int] | None, progress: Progress
) -> dict[Path, BoardCorners]:
    """Return the corners in each usable photo. The first sets the image size and orientation."""
    quarter_turns = _read_quarter_turns(photos[0])

    def detect_board(photo: Path) -> BoardCorners | ImageReadError | None:
        try:
            grey = np.asarray(read_image(photo).image.convert("L"))
        except ImageReadError as error:
            return error
        # Intrinsics belong to the sensor, so all photos need the same orientation relative to it.
        grey = np.rot90(grey, quarter_turns - _read_quarter_turns(photo))
        return find_corners(np.ascontiguousarray(grey), chessboard)

    views: dict[Path, BoardCorners] = {}
    progress.start("Finding the board", len(photos), "photos")
    results = map_threads(detect_board, photos, count_usable_cores())
    for photo, result in zip(photos, results, strict=True):
        if result is None:
            progress.log_message(f"Skipped {photo}: no board found.")
        elif isinstance(result, ImageReadError):
            progress.log_message(f"Skipped {photo}: {result.reason}.")
        elif result.image_size_wh == (expected := next(iter(views.values()), result).image_size_wh):
            views[photo] = result
        else:
            width, height = result.image_size_wh
            progress.log_message(
                f"Skipped {photo}: its size is {width}x{height}; expected "
                f"{expected[0]}x{expected[1]}, as in the first photo."
            )
        progress.advance()
    if len(views) < MIN_PHOTO_COUNT:
        hint = (
            "--chessboard counts inner corners, one fewer than squares, and all must be visible."
            if chessboard
            else "Use the board that `synth calibrate` saves, or describe yours with --chessboard."
        )
        raise SynthError(
            f"The board is usable in {len(views)} of {len(photos)} photos; expected at least "
            f"{MIN_PHOTO_COUNT}, and 15 are recommended. {hint}"
        )
    return views


def _fit_without_outliers(
    views: dict[Path, BoardCorners], progress: Progress
) -> tuple[list[Path], LensFit]:
    """Return the inlier photos, at most `MAX_PHOTO_COUNT`, and the fit to them."""
    photos = list(views)
    if len(photos) > MAX_PHOTO_COUNT:
        photos = [
            photos[index * len(photos) // MAX_PHOTO_COUNT] for index in range(MAX_PHOTO_COUNT)
        ]
    fit = fit_lens([views[photo] for photo in photos])
    max_error_px = max(
        _OUTLIER_ERROR_PER_MEDIAN * np.median(fit.view_errors_px),
        max(views[photos[0]].image_size_wh) * _MAX_ERROR_PER_SIDE,
    )
    outliers = {
        photo: error_px
        for photo, error_px in zip(photos, fit.view_errors_px, strict=True)
        if error_px > max_error_px
    }
    inliers = [photo for photo in photos if photo not in outliers]
    if not outliers or len(inliers) < MIN_PHOTO_COUNT:
        return photos, fit
    for photo, error_px in outliers.items():
        progress.log_message(
            f"Skipped {photo}: its reprojection error is {error_px:.2f} px; expected at most "
            f"{max_error_px:.2f}. It may be blurred or zoomed."
        )
    return inliers, fit_lens([views[photo] for photo in inliers])


def _log_fit_warnings(views: list[BoardCorners], fit: LensFit, progress: Progress) -> None:
    size_wh = views[0].image_size_wh
    hull = cv2.convexHull(np.concatenate([view.image_points for view in views]))
    if (coverage := cv2.contourArea(hull) / np.prod(size_wh)) < _MIN_COVERAGE:
        progress.log_message(
            f"The board covered {coverage:.0%} of the frame, so the distortion elsewhere is "
            "extrapolated. Add photos with the board in the corners."
        )
    if fit.error_px > (max_error_px := max(size_wh) * _MAX_ERROR_PER_SIDE):
        progress.log_message(
            f"The reprojection error is {fit.error_px:.2f} px; expected at most "
            f"{max_error_px:.2f}. Keep the board flat, and the zoom and focus fixed."
        )


def _update_checksum(content: bytes) -> bytes:
    """Set the file's checksum value. `sign_output` appends a comment, which JSON and XML reject."""
    digest = hashlib.sha256(_CHECKSUM_PATTERN.sub(b"", content)).hexdigest()
    return _CHECKSUM_PATTERN.sub(f"sha256_{digest[:16]}".encode(), content)


def _is_unmodified_calibration(content: bytes) -> bool:
    return bool(_CHECKSUM_PATTERN.search(content)) and content == _update_checksum(content)


def _save_calibration(result: CalibrationResult) -> None:
    """Write `result.file` with the keys of OpenCV's calibration sample."""
    pinhole = result.lens.pinhole
    matrix = [[pinhole.fx, 0, pinhole.cx], [0, pinhole.fy, pinhole.cy], [0, 0, 1]]
    mode = cv2.FILE_STORAGE_WRITE | cv2.FILE_STORAGE_MEMORY
    storage = cv2.FileStorage(result.file.suffix.lower(), mode)
    storage.write("synth_format_version", FORMAT_VERSION)
    storage.write("image_width", pinhole.width)
    storage.write("image_height", pinhole.height)
    storage.write("camera_matrix", np.array(matrix))
    storage.write("distortion_coefficients", np.array([result.lens.distortion or (0.0,) * 5]))
    storage.write("avg_reprojection_error", result.error_px)
    storage.write("cam_from_world", np.asarray(result.cam_from_world))
    storage.write("synth_checksum", _CHECKSUM_PLACEHOLDER)
    write_atomically(result.file, _update_checksum(storage.releaseAndGetString().encode()))


def _save_board(output_path: str | Path) -> Path:
    image_format = Path(output_path).suffix[1:].upper()
    path = validate_output_file(
        output_path,
        ".pdf",
        ".png",
        command="calibrate",
        is_replaceable=lambda content: content == render_board_page(image_format),
    )
    write_atomically(path, render_board_page(image_format))
    return path


def calibrate(
    photos: str | Path | Sequence[str | Path] = (),
    out: str | Path | None = None,
    *,
    square: float | None = None,
    chessboard: tuple[int, int] | None = None,
    pose: str | Path | None = None,
    progress: Progress = NULL_PROGRESS,
) -> CalibrationResult | Path:
    """Calibrate a camera from photos of a board, or save the board to print.

    Args:
        photos: Image files or directories. If empty, the board is saved and its path returned.
        out: Output file. The default is `camera.yaml`, or `board.pdf` for the board.
        square: Side of one printed square, in millimetres.
        chessboard: Inner corner counts (columns, rows) of a plain chessboard used instead.
        pose: The photo in which the board is at the scene's origin. The default is the first
            photo in which it is detected.
        progress: Receives progress updates and warnings.
    """
    if not photos:
        if square or chessboard or pose:
            raise SynthError(
                "photos is empty, but square, chessboard or pose is set. Pass photos of the "
                "board, or omit these options to save a board for printing."
            )
        return _save_board(out or "board.pdf")
    output_path = validate_output_file(
        out or "camera.yaml",
        *(".yaml", ".yml", ".xml", ".json"),
        command="calibrate",
        is_replaceable=_is_unmodified_calibration,
    )
    if chessboard and (square is None or min(chessboard) < 3 or max(chessboard) > 100):
        raise SynthError(
            f"chessboard is {chessboard} and square is {square}; --chessboard takes 3 to 100 inner "
            "corners per side, and needs --square MM."
        )
    if square is not None and not 0.1 <= square <= 1000:
        raise SynthError(
            f"square (--square) is {square:g}; expected one square's side in millimetres, from "
            "0.1 to 1000, such as 25."
        )
    paths = _find_photos([photos] if isinstance(photos, str | Path) else photos)
    if pose is not None:
        if not Path(pose).is_file():
            raise SynthError(f"pose (--pose) is {pose}: no such photo. Pass an image file's path.")
        paths = [Path(pose), *(path for path in paths if not path.samefile(pose))]

    views = _detect_boards(paths, chessboard, progress)
    inliers, fit = _fit_without_outliers(views, progress)
    if pose is not None and inliers[0] != paths[0]:
        raise SynthError(f"pose (--pose) is {pose}, in which the board is not usable. Retake it.")
    _log_fit_warnings([views[path] for path in inliers], fit, progress)
    cam_from_world = fit.cam_from_board[0].copy()
    cam_from_world[:3, 3] *= (square or SQUARE_MM) / 1000
    result = CalibrationResult(
        output_path, fit.lens, cam_from_world, inliers[0], fit.error_px, inliers
    )
    _save_calibration(result)
    return result
