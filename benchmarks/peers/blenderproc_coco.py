"""Render a plan with BlenderProc 2.8's defaults, except for the samples, to PNG and COCO labels.

Usage: python blenderproc_coco.py SAMPLES PLAN OUTPUT, with bpy 4.2 and blenderproc installed.
"""

import sys

from blenderproc_wheel import open_blenderproc
from plan_scene import PlanScene

sample_count, plan_path, output_directory = sys.argv[1:]
with open_blenderproc() as bproc:
    bproc.renderer.set_max_amount_of_samples(int(sample_count))
    plan_scene = PlanScene(plan_path)
    bproc.renderer.enable_segmentation_output(
        map_by=["category_id", "instance"], default_values={"category_id": 0}
    )
    for frame in plan_scene.frames:
        bproc.utility.reset_keyframes()
        plan_scene.apply_frame(frame)
        bproc.camera.add_camera_pose(frame["camera"])
        passes = bproc.renderer.render()
        bproc.writer.write_coco_annotations(
            output_directory,
            instance_segmaps=passes["instance_segmaps"],
            instance_attribute_maps=passes["instance_attribute_maps"],
            colors=passes["colors"],
            color_file_format="PNG",
        )
