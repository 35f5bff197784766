"""Runs a trained detector's ONNX file with ONNX Runtime."""

import os
from collections.abc import Callable, Generator, Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from synth.core.geometry import Pixels
from synth.detection.arguments import check_device, check_numbers, require_path
from synth.detection.boxes import Detections, apply_class_agnostic_nms, apply_nms, letterbox_image
from synth.detection.metadata import INPUT_NAME, MODEL_FILE_NAME, OUTPUT_NAMES, ModelMetadata
from synth.imaging.image_io import read_pixels
from synth.utils.concurrency import count_usable_cores, map_threads
from synth.utils.errors import SynthError, may_contain_secret, require_extra

with require_extra("detect"):
    import onnxruntime

MAX_OBJECTS = 1000  # per image
_CPU_PROVIDER, _GPU_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_LOG_LEVEL = 4
_MAX_CONCURRENT_IMAGES = 8

ImageInput = Pixels | Image.Image | str | os.PathLike[str]


def _convert_pil_image(image: Image.Image) -> Pixels:
    is_unread_file = isinstance(image, ImageFile.ImageFile) and image.tile and not image.tell()
    if is_unread_file and (file_name := getattr(image, "filename", "")):
        return read_pixels(Path(os.fsdecode(file_name)))  # Pillow would truncate 16-bit colour
    if image.mode == "F" or image.mode.startswith("I"):
        raise SynthError(
            f"The PIL image has mode {image.mode}, whose range is unknown. Convert it to 8 bits, "
            "or pass the path of its file."
        )
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def _load_pixels(image: ImageInput) -> Pixels:
    """Return `image` as upright uint8 RGB of shape `(height, width, 3)`, or raise `SynthError`."""
    if isinstance(image, str | os.PathLike):
        if "://" in str(image):  # the message must not repeat a password
            raise SynthError("The image is a URL. Pass a file, or open a stream with synth.Watch.")
        return read_pixels(Path(image))
    if isinstance(image, Image.Image):
        image = _convert_pil_image(image)
    if not isinstance(image, np.ndarray):
        actual = f"a {type(image).__name__}"
    elif image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        actual = f"{image.dtype} of shape {image.shape}"
    else:
        return image
    raise SynthError(
        f"The image is {actual}; expected uint8 RGB pixels of shape (height, width, 3), a PIL "
        "image or the path of an image file."
    )


def _find_model_file(run: str | Path) -> Path:
    require_path("run", run)
    path = Path(run)
    if path.is_file():
        return path
    if not path.is_dir():
        subject = (
            "The run" if may_contain_secret(str(run)) else run
        )  # the source and run may be swapped
        raise SynthError(f"{subject} does not exist. The first argument must be a run directory.")
    model_paths = (
        [path / MODEL_FILE_NAME]
        if (path / MODEL_FILE_NAME).is_file()
        else sorted(path.glob("[!.]*.onnx"))
    )
    if not model_paths:
        raise SynthError(
            f"{run} has no ONNX file. The first argument must be a run directory. If "
            "`synth train` was stopped, run it again to finish."
        )
    if len(model_paths) > 1:
        raise SynthError(
            f"{run} has {len(model_paths)} ONNX files. Pass one, such as {model_paths[0]}."
        )
    return model_paths[0]


def _create_session(path: Path, device: str, thread_count: int) -> onnxruntime.InferenceSession:
    # ORT_DISABLE_TELEMETRY comes too late if the caller imported onnxruntime before synth, and
    # Windows' TraceLogging builds ignore it.
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    # With every core available, onnxruntime's default is faster: it skips hyperthreads.
    options.intra_op_num_threads = 0 if thread_count == os.cpu_count() else thread_count
    # Threads that spin between frames would starve decoding and drawing.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    use_gpu = device != "cpu" and _GPU_PROVIDER in onnxruntime.get_available_providers()
    if use_gpu:
        onnxruntime.preload_dlls()
    content = path.read_bytes()  # given bytes, a graph cannot load external data files
    try:
        return onnxruntime.InferenceSession(
            content, options, [_GPU_PROVIDER, _CPU_PROVIDER] if use_gpu else [_CPU_PROVIDER]
        )
    except Exception as error:  # onnxruntime's errors share no narrower base class
        raise SynthError(
            f"{path} is not an ONNX file that onnxruntime {onnxruntime.__version__} can load. Pass "
            f"a run directory or its {MODEL_FILE_NAME}; if it is corrupt, copy it again. ({error})"
        ) from None


class Detector:
    """Finds objects in images. An instance is thread-safe."""

    def __init__(self, run: str | Path, device: str = "auto", threads: int | None = None) -> None:
        """Load a trained model.

        Args:
            run: The directory that `synth train` wrote, or its ONNX file.
            device: "auto", "cpu" or "gpu".
            threads: The number of CPU threads for inference. By default, every usable core.
        """
        check_device(device)
        check_numbers(threads=threads, are_integers=True)
        if threads is not None and not 1 <= threads <= 1024:
            raise SynthError(f"--threads is {threads}; expected 1 to 1024.")
        self.file = _find_model_file(run)
        self._thread_count = threads or count_usable_cores()
        self._concurrency = min(self._thread_count, _MAX_CONCURRENT_IMAGES)
        self._session = _create_session(self.file, device, self._thread_count)
        self.device = "gpu" if _GPU_PROVIDER in self._session.get_providers() else "cpu"
        if device == "gpu" != self.device:
            raise SynthError(
                "onnxruntime finds no GPU here. For an NVIDIA GPU, uninstall onnxruntime and "
                "install 'onnxruntime-gpu[cuda,cudnn]'. Or use --device cpu."
            )
        self.metadata = ModelMetadata.from_onnx_properties(
            self._session.get_modelmeta().custom_metadata_map, self.file
        )
        self.class_names = self.metadata.class_names

    @cached_property
    def _concurrent_detector(self) -> Detector:
        detector = copy(self)
        if self.device == "cpu" and self._concurrency > 1:
            detector._session = _create_session(
                self.file, "cpu", self._thread_count // self._concurrency
            )
        return detector

    def map[T, R](self, function: Callable[[Detector, T], R], values: Iterable[T]) -> Generator[R]:
        """Yield `function(detector, value)` in order. One image per core maximises throughput."""
        return map_threads(partial(function, self._concurrent_detector), values, self._concurrency)

    def resolve_threshold(self, confidence: float | None) -> float:
        """Return the validated `confidence`, or the model's stored threshold if it is None."""
        check_numbers(confidence=confidence)
        if confidence is not None and not 0 < confidence <= 1:
            raise SynthError(f"--confidence is {confidence:g}; expected over 0 and up to 1.")
        return confidence or self.metadata.confidence

    def find(self, rgb: ImageInput, confidence: float | None = None) -> Detections:
        """Return the objects in an image, by descending score.

        Args:
            rgb: A uint8 RGB array of shape `(height, width, 3)`, a PIL image, or a file's path.
                Boxes are in the pixels of the image after its EXIF rotation.
            confidence: The minimum score. By default, the threshold stored with the model.
        """
        return apply_class_agnostic_nms(
            self.find_candidates(rgb, self.resolve_threshold(confidence))
        )

    def find_candidates(
        self,
        rgb: ImageInput,
        min_score: float,
        max_boxes: int = MAX_OBJECTS,
        full_wh: tuple[int, int] | None = None,
    ) -> Detections:
        """Return detections as `find` does, but without class-agnostic NMS.

        If `rgb` is a downscaled copy, boxes are scaled to the original size `full_wh`.
        """
        check_numbers(min_score=min_score)
        letterboxed = letterbox_image(_load_pixels(rgb), self.metadata.input_wh)
        if full_wh:
            downscale_xyxy = np.divide(letterboxed.image_wh * 2, full_wh * 2)
            letterboxed = replace(
                letterboxed, image_wh=full_wh, scale_xyxy=letterboxed.scale_xyxy * downscale_xyxy
            )
        boxes, scores = self._session.run(OUTPUT_NAMES, {INPUT_NAME: letterboxed.pixels[None]})
        if scores.shape[-1] != len(self.class_names):
            raise SynthError(
                f"{self.file} outputs {scores.shape[-1]} classes, but its metadata lists "
                f"{len(self.class_names)}. Export it again."
            )
        metadata = self.metadata
        return apply_nms(
            boxes[0], scores[0], letterboxed, metadata.nms_iou, min_score, max_boxes, metadata.votes
        )
