"""Boxes, masks, keypoints and visibility from geometry and the id pass."""
