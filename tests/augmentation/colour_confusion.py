"""Measures how often an object's colour is nearest to another class's median colour."""

from collections import defaultdict

import numpy as np

from synth.augmentation.class_colours import convert_to_lab


def measure_colours(samples):
    """Return the CIELAB colours of the labels in pairs of image and labels, by class id."""
    colours = defaultdict(list)
    for image, labels in samples:
        for label in labels:
            mask = label.to_cropped_mask(image.shape[1::-1])
            pixels = image[mask.region]
            height, width = mask.pixels.shape
            centre = pixels[height // 4 : height - height // 4, width // 4 : width - width // 4]
            pixels = pixels[mask.pixels] if label.has_shape else centre.reshape(-1, 3)
            colours[label.class_id].append(convert_to_lab(np.median(pixels, axis=0)))
    return colours


def measure_confusion(colours, medians):
    """Return the fraction of each class's `colours` that is nearest to another class's median."""
    class_ids = np.array(list(medians))
    fractions = {}
    for class_id in medians:
        offsets = np.array(colours[class_id])[:, None] - list(medians.values())
        nearest_ids = class_ids[np.linalg.norm(offsets, axis=2).argmin(axis=1)]
        fractions[class_id] = np.mean(nearest_ids != class_id)
    return fractions
