"""Serialises `scara_cell` frames, so that peers render the same meshes, cameras and lights."""

import json
import math
from pathlib import Path

from synth.core.frame_spec import FrameSpec
from synth.core.geometry import make_scaling
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.utils.progress import NULL_PROGRESS


def _serialise_frame(frame: FrameSpec) -> dict:
    category_ids = {instance.pass_id: instance.class_id + 1 for instance in frame.instances}
    environment = frame.environment
    pinhole = frame.camera.pinhole
    return {
        "models": [
            {
                "path": str(placement.mesh.path),
                "matrix": placement.world_from_mesh.tolist(),
                "has_override": placement.material_override.rgb is not None,
                "rgb_roughness": [
                    *(placement.material_override.rgb or (1, 1, 1)),
                    placement.material_override.roughness or 1,
                ],
                "category_id": category_ids.get(placement.pass_id, 0),
            }
            for placement in frame.placements
        ],
        "floor": {
            "matrix": environment.floor.world_from_square.tolist(),
            "rgb_roughness": [*environment.floor.rgb, environment.floor.roughness],
        },
        "lamps": [
            {
                "direction": lamp.direction.tolist(),
                "strength": lamp.strength,
                "diameter_rad": math.radians(lamp.diameter_deg),
            }
            for lamp in environment.lamps
        ],
        "hdri": environment.hdri,
        "hdri_rotation_rad": math.radians(environment.hdri_rotation_deg),
        # Blender's camera looks along -Z with Y up, and OpenCV's along +Z with Y down.
        "camera": (frame.camera.world_from_cam @ make_scaling([1, -1, -1])).tolist(),
        "resolution": [pinhole.width, pinhole.height],
        "fov_rad": 2 * math.atan(pinhole.width / 2 / pinhole.fx),
    }


def write_peer_plan(path: Path, frame_count: int, resolution: tuple[int, int]) -> None:
    job = RenderJob("scara_cell", Overrides(resolution=resolution), NULL_PROGRESS)
    job.library.convert_models()
    frames = [_serialise_frame(job.sample_frame(index)) for index in range(frame_count)]
    path.write_text(json.dumps(frames))
