"""The only package that imports bpy. It runs in a subprocess, and exchanges plain data."""
