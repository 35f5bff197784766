"""Reading, writing and drawing on images."""
