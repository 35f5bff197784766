"""Detection results, IoU, letterboxing and non-maximum suppression (NMS)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from synth.core.geometry import Array, Bools, Floats, Ints, Pixels
from synth.detection.metadata import STRIDE, Preprocessing

PAD_VALUE = Preprocessing().pad_value
EVALUATION_MIN_SCORE = 0.001  # average precision includes low-scoring boxes
EVALUATION_MAX_BOXES = 300
_CANDIDATES_PER_BOX = 10
_SAME_OBJECT_IOU = 0.85
_MIN_VOTE_SCORE_RATIO = 0.25  # of the kept box's score
_VOTING_CHUNK_SIZE = 16


@dataclass(frozen=True, eq=False)
class Detections:
    boxes_xyxy: Floats  # (n, 4) pixels; the image spans (0, 0) to (width, height)
    class_ids: Ints  # (n,)
    scores: Floats  # (n,); 1 for ground truth

    @classmethod
    def from_labels(cls, labels: Iterable[tuple[int, Sequence[float]]]) -> Self:
        """Create ground truth from pairs of class id and pixel box."""
        rows = np.array([(class_id, *box) for class_id, box in labels], dtype=float).reshape(-1, 5)
        return cls(rows[:, 1:], rows[:, 0].astype(int), np.ones(len(rows)))

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        arrays = [
            (part.boxes_xyxy, part.class_ids, part.scores) for part in (cls.from_labels([]), *parts)
        ]
        return cls(*map(np.concatenate, zip(*arrays, strict=True)))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Bools | Ints | slice) -> Self:
        return type(self)(self.boxes_xyxy[index], self.class_ids[index], self.scores[index])

    def to_rows(self) -> list[tuple[int, list[float], float]]:
        """Return the class id, box and score of each detection as Python numbers."""
        columns = self.class_ids.tolist(), self.boxes_xyxy.tolist(), self.scores.tolist()
        return list(zip(*columns, strict=True))


def xyxy_to_xywh(boxes_xyxy: Floats) -> Floats:
    """Convert `(n, 4)` corners to left, top, width and height."""
    return np.hstack([boxes_xyxy[:, :2], boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]])


def compute_iou_matrix(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """Return the `(n, m)` IoU of `(n, 4)` and `(m, 4)` boxes with positive areas."""
    first, second = first_xyxy.T[:, :, None], second_xyxy.T[:, None, :]
    sides = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(min=0)
    intersection = sides[0] * sides[1]
    areas = [(box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)]
    return np.asarray(intersection / (areas[0] + areas[1] - intersection))


@dataclass(frozen=True, eq=False)
class LetterboxedImage:
    pixels: Pixels  # padded on the right and at the bottom
    image_wh: tuple[int, int]  # of the original image
    scale_xyxy: Floats  # multiplies a box in the original image to give the box in `pixels`


def resize_image(image: Array, size_wh: tuple[int, int]) -> Pixels:
    # Area halving followed by one bilinear step barely aliases, and is far faster than INTER_AREA.
    while image.shape[1] >= 2 * size_wh[0] and image.shape[0] >= 2 * size_wh[1]:
        half_wh = image.shape[1] // 2, image.shape[0] // 2
        image = cv2.resize(image, half_wh, interpolation=cv2.INTER_AREA)
    return np.asarray(image if image.shape[1::-1] == size_wh else cv2.resize(image, size_wh))


def letterbox_image(image: Pixels, input_wh: tuple[int, int]) -> LetterboxedImage:
    """Resize an `(h, w, 3)` image to fit `input_wh`, and pad it to a multiple of `STRIDE`.

    The aspect ratio is kept. `input_wh` is transposed if its orientation differs from the image's.
    """
    height, width = image.shape[:2]
    if (width - height) * (input_wh[0] - input_wh[1]) < 0:
        input_wh = input_wh[1], input_wh[0]
    scale = min(input_wh[0] / width, input_wh[1] / height)
    size_wh = max(1, round(width * scale)), max(1, round(height * scale))
    right, bottom = (-side % STRIDE for side in size_wh)
    pixels: Array = resize_image(image, size_wh)
    if right or bottom:
        grey = (PAD_VALUE,) * 3
        pixels = cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=grey)
    scale_xyxy = np.array([size_wh[0] / width, size_wh[1] / height] * 2)
    return LetterboxedImage(pixels, (width, height), scale_xyxy)


def _apply_box_voting(candidates: Detections, kept_indices: Ints, nms_iou: float) -> Detections:
    """Return the kept boxes of one class, each averaged with the boxes that it suppressed."""
    kept = candidates[kept_indices]
    is_unassigned = np.ones(len(candidates), bool)
    is_unassigned[kept_indices] = False
    for start in range(0, len(kept), _VOTING_CHUNK_SIZE):
        span = slice(start, start + _VOTING_CHUNK_SIZE)
        chunk = kept[span]
        rows = np.arange(len(chunk))
        ious = compute_iou_matrix(chunk.boxes_xyxy, candidates.boxes_xyxy)
        is_suppressed = (ious > nms_iou) & is_unassigned
        is_unassigned &= ~is_suppressed.any(axis=0)
        # A candidate votes only for the highest-scoring box that suppresses it.
        votes = is_suppressed & (rows[:, None] == is_suppressed.argmax(axis=0))
        votes[rows, kept_indices[span]] = True
        votes &= candidates.scores >= _MIN_VOTE_SCORE_RATIO * chunk.scores[:, None]
        weights = votes * candidates.scores**2
        kept.boxes_xyxy[span] = weights @ candidates.boxes_xyxy / weights.sum(axis=1, keepdims=True)
    return kept


def apply_nms(
    boxes_xyxy: Floats,
    scores: Floats,
    image: LetterboxedImage,
    nms_iou: float = 0.6,
    min_score: float = EVALUATION_MIN_SCORE,
    max_boxes: int = EVALUATION_MAX_BOXES,
    use_box_voting: bool = False,
) -> Detections:
    """Apply per-class NMS to a network's `(n, 4)` boxes and `(n, class_count)` scores for `image`.

    The result is in the pixels of the original image, sorted by descending score.
    """
    flat_scores = scores.ravel()
    min_candidate_score = _MIN_VOTE_SCORE_RATIO * min_score if use_box_voting else min_score
    indices = np.flatnonzero(flat_scores >= min_candidate_score)
    if len(indices) > (max_count := max_boxes * _CANDIDATES_PER_BOX):
        indices = indices[np.argpartition(flat_scores[indices], -max_count)[-max_count:]]
    box_indices, class_ids = np.divmod(indices, scores.shape[1])
    boxes = np.clip(boxes_xyxy[box_indices] / image.scale_xyxy, 0, image.image_wh * 2)
    detections = Detections(boxes, class_ids, flat_scores[indices].astype(float))
    detections = detections[(boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])]
    class_results = []
    for class_id in np.unique(detections.class_ids[detections.scores >= min_score]):
        candidates = detections[detections.class_ids == class_id]
        eligible = np.flatnonzero(candidates.scores >= min_score)
        boxes_xywh = xyxy_to_xywh(candidates.boxes_xyxy[eligible]).tolist()
        selected = cv2.dnn.NMSBoxes(boxes_xywh, candidates.scores[eligible].tolist(), 0, nms_iou)
        kept = eligible[np.asarray(selected, int)[:max_boxes]]
        class_results.append(
            _apply_box_voting(candidates, kept, nms_iou) if use_box_voting else candidates[kept]
        )
    detections = Detections.concatenate(class_results)
    return detections[np.argsort(-detections.scores, kind="stable")[:max_boxes]]


def apply_class_agnostic_nms(detections: Detections) -> Detections:
    """Drop boxes that coincide with a higher-scoring box of another class.

    `detections` must be sorted by descending score.
    """
    ious = compute_iou_matrix(detections.boxes_xyxy, detections.boxes_xyxy)
    conflicts = (ious > _SAME_OBJECT_IOU) & (detections.class_ids[:, None] != detections.class_ids)
    return detections[~np.tril(conflicts).any(axis=1)]
