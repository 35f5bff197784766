"""Running a trained detector with ONNX Runtime. This package does not import torch."""
