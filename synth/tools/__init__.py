"""Commands that create scenes, calibrate cameras, select photos and check datasets."""
