"""The scene file: its schema, defaults and validation."""
