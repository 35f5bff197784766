"""Converts model files to cached meshes, with one importer module for each format.

An importer defines `import_model(builder: AssemblyBuilder)`. If only Blender can tell which files a
model references, it also defines `list_references(path)`.
"""
