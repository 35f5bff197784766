"""Render a .blend file with a fixed sample count in every pixel, as a reference image.

Usage: python converged_cycles.py BLEND PNG SAMPLES
"""

import sys

import bpy

blend_path, image_path, sample_count = sys.argv[1:]
bpy.ops.wm.open_mainfile(filepath=blend_path)
scene = bpy.context.scene
scene.cycles.samples = int(sample_count)
scene.cycles.use_adaptive_sampling = False
scene.render.filepath = image_path
scene.render.dither_intensity = 0
bpy.ops.render.render(write_still=True)
