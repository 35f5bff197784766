"""`Recipe`: runs an Albumentations pipeline on an image and its labels."""

import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import albumentations as A
import cv2
import numpy as np

from augment.builtin import optimise_transform
from augment.colour_strength import ColourStrength, scale_colour_ranges
from augment.label_tracking import LabelTracker, affects_labels, install_tracking_hooks
from augment.labels import Array, Label
from augment.warp import Warp

SerialisedPipeline = dict[str, Any]  # as returned by `albumentations.to_dict`

MIN_VISIBLE_FRACTION = 0.1
_MIN_RETAINED_BOX_FRACTION = 0.2  # a smaller corner of a box often holds none of the object
_LARGE_AREA_FRACTION = 0.1  # of the image: a box this large is exempt from that minimum

# Transforms keep their random state and last parameters, so each thread builds its own.
_thread_state = threading.local()


class RecipeError(ValueError):
    """A recipe that cannot be loaded or run. The message names the cause."""


@dataclass(frozen=True)
class AugmentedSample:
    """The result of calling a `Recipe`."""

    image: Array
    labels: list[Label]
    unlabelled: list[Label]  # objects below the visibility or size limits
    warp: Warp | None  # from the original to this image; None if that is not projective


def _iter_leaf_transforms(node: Any) -> Iterator[A.BasicTransform]:
    if isinstance(node, A.BasicTransform):
        yield node
    elif not isinstance(node, A.SelectiveChannelTransform):  # its children get only the image
        for child in node.transforms:
            yield from _iter_leaf_transforms(child)


def _build_pipeline(serialised: SerialisedPipeline) -> A.Compose:
    pipeline = A.from_dict(serialised)
    for transform in _iter_leaf_transforms(pipeline):
        optimise_transform(transform)
        if affects_labels(transform):
            install_tracking_hooks(transform)
    return pipeline


def list_transforms(pipeline: SerialisedPipeline) -> list[dict[str, Any]]:
    """Return the top-level transforms of a serialised pipeline."""
    return list(pipeline["transform"]["transforms"])


def replace_transforms(
    pipeline: SerialisedPipeline, transforms: Iterable[dict[str, Any]]
) -> SerialisedPipeline:
    """Return a serialised pipeline with other top-level transforms."""
    return {"transform": pipeline["transform"] | {"transforms": list(transforms)}}


@dataclass(frozen=True, eq=False)
class Recipe:
    """An augmentation pipeline. It is thread-safe, and picklable for data-loader workers."""

    name: str
    pipeline: SerialisedPipeline
    upright_pipeline: SerialisedPipeline | None = None  # for labels that are not rotatable
    box_limits: dict[str, float] = field(default_factory=dict)  # from the user's `bbox_params`
    skipped_transforms: tuple[str, ...] = ()  # those whose output is not an 8-bit image
    colour_strength: ColourStrength = field(default_factory=ColourStrength)

    @property
    def is_default(self) -> bool:
        """Whether it is `camera` or `transfer`, whose ranges synth chooses."""
        return self.name in ("camera", "transfer") and self.upright_pipeline is not None

    def narrow_colours(self, strength: ColourStrength) -> Recipe:
        """Return this default recipe with its colour ranges scaled by `strength`."""

        def narrow_pipeline(pipeline: SerialisedPipeline) -> SerialisedPipeline:
            transforms = (scale_colour_ranges(node, strength) for node in list_transforms(pipeline))
            return replace_transforms(pipeline, transforms)

        return replace(
            self,
            pipeline=narrow_pipeline(self.pipeline),
            upright_pipeline=self.upright_pipeline and narrow_pipeline(self.upright_pipeline),
            colour_strength=strength,
        )

    def _get_pipeline(self, is_upright: bool) -> A.Compose:
        pipelines = (
            vars(_thread_state).setdefault("pipelines", WeakKeyDictionary()).setdefault(self, {})
        )
        if is_upright not in pipelines:
            pipelines[is_upright] = _build_pipeline(
                self.upright_pipeline if is_upright and self.upright_pipeline else self.pipeline
            )
        return pipelines[is_upright]

    def _is_trainable(self, label: Label, min_visible: float, image_area: int) -> bool:
        left, top, right, bottom = label.label_box
        width, height = right - left, bottom - top
        get_limit = self.box_limits.get
        shows_object = label.has_shape or width * height >= _LARGE_AREA_FRACTION * image_area
        min_retained = get_limit("min_visibility") or (
            0 if shows_object else _MIN_RETAINED_BOX_FRACTION
        )
        return (
            label.visible_fraction * label.retained_fraction >= min_visible
            and label.retained_fraction >= min_retained
            and width >= get_limit("min_width", 0)
            and height >= get_limit("min_height", 0)
            and width * height >= get_limit("min_area", 0)
            and max(width, height) <= get_limit("max_accept_ratio", np.inf) * min(width, height)
        )

    def __call__(
        self,
        image: Array,
        labels: Sequence[Label],
        rng: np.random.Generator,
        min_visible: float = MIN_VISIBLE_FRACTION,
    ) -> AugmentedSample:
        """Augment an image and its labels. The result depends only on the arguments.

        Args:
            image: RGB pixels of shape `(height, width, 3)` and dtype uint8.
            labels: The objects in `image`.
            rng: The source of all randomness.
            min_visible: An object with a lower visible fraction goes to `unlabelled`.

        Raises:
            RecipeError: A transform failed.
        """
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise ValueError(
                f"`image` has shape {image.shape} and dtype {image.dtype}; expected "
                "(height, width, 3) and uint8."
            )
        # Backgrounds stay upright too, or a model could learn that rotation implies no object.
        visible_labels = [label for label in labels if label.visible_fraction >= min_visible]
        is_upright = not labels or not all(label.is_rotatable for label in visible_labels)
        pipeline = self._get_pipeline(is_upright)
        # `Compose(seed=)` gives every transform the same seed, which correlates their draws.
        pipeline.set_random_state(rng, random.Random(rng.bytes(16)))
        cv2.setRNGSeed(int(rng.integers(2**31)))
        tracker = LabelTracker(labels, (image.shape[1], image.shape[0]))
        try:
            # Some transforms require the key `mask`, which the tracker fills in.
            image = pipeline(image=image, mask=None, tracker=tracker)["image"]
        except Exception as error:  # transforms raise many types, including Exception
            raise RecipeError(f"the recipe {self.name} failed: {str(error).strip()}") from error
        if image.shape[2:] != (3,):
            image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
        result = AugmentedSample(image, [], [], tracker.warp)
        for label in tracker.resolve_labels():
            is_trainable = self._is_trainable(label, min_visible, image.shape[0] * image.shape[1])
            (result.labels if is_trainable else result.unlabelled).append(label)
        return result
