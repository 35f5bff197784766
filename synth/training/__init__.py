"""Training a detector on a YOLO dataset."""

import os

from synth.utils.errors import require_extra

# OpenMP threads spin while idle. With the default spin count, a step is many times slower when
# another process uses a core. With no spinning, it is slower on an idle machine.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # read when torch is first imported

with require_extra("train"):
    import onnx  # noqa: F401
    import timm  # noqa: F401
    import torch  # noqa: F401
