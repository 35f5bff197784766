"""Infrastructure that knows nothing about scenes, datasets or detectors."""
