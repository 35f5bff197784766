"""Generated distractor meshes and textures."""
