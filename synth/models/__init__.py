"""The detectors that `synth train` can train. Importing this package does not import torch."""

from synth.models.registry import MODEL_SPECS

MODELS = tuple(MODEL_SPECS)
SIZES = tuple(dict.fromkeys(size for spec in MODEL_SPECS.values() for size in spec.sizes))
