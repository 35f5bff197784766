"""Rendering on a Dask cluster, and starting one that is secured with mutual TLS."""

from synth.utils.errors import require_extra

with require_extra("cluster"):
    import cryptography  # noqa: F401
    import distributed  # noqa: F401
