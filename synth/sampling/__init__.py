"""Domain randomisation: samples a frame from the scene, the seed and the frame index."""
