"""Datasets on disk: YOLO directories, with synth's frame records next to the images."""
