"""Render a plan with the paper's recipe: Cycles' defaults at 32 samples, to PNG, with no labels."""

import argparse

import bpy
from plan_scene import PlanScene

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpu", action="store_true", help="use the first GPU, if there is one")
parser.add_argument("plan_path")
parser.add_argument("output_directory")
options = parser.parse_args()

bpy.ops.wm.read_factory_settings(use_empty=True)
scene = bpy.context.scene
scene.render.engine = "CYCLES"
scene.cycles.samples = 32
plan_scene = PlanScene(options.plan_path)
if options.gpu:
    from synth.blender.devices import apply_device_allocation, find_gpus
    from synth.blender.protocol import DeviceAllocation

    apply_device_allocation(DeviceAllocation(next(iter(find_gpus()), None)))
for index, frame in enumerate(plan_scene.frames):
    plan_scene.apply_frame(frame)
    scene.render.filepath = f"{options.output_directory}/{index:06d}.png"
    bpy.ops.render.render(write_still=True)
