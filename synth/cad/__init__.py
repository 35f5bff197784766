"""Model files to meshes in metres with Z up, converted once and cached by content."""
