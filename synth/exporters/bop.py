"""BOP: 6D poses, models, visible and amodal masks, and depth."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import cv2
import numpy as np

from synth.core import masks
from synth.core.frame_spec import FrameSpec
from synth.core.geometry import Array, Bools, Floats, Pinhole, compute_bounds, make_translation
from synth.dataset.image_files import read_frame_depth
from synth.dataset.manifest import MANIFEST_FILE_NAME, Manifest
from synth.dataset.records import Record
from synth.dataset.yolo_dataset import DatasetItem
from synth.exporters.bop_models import (
    MM_PER_M,
    BopObjectIndex,
    Viewpoint,
    build_model,
    compute_amodal_mask,
    iter_instance_bodies,
    split_mask_by_body,
)
from synth.exporters.context import (
    ExportContext,
    Exporter,
    ExportSample,
    estimate_image_and_label_bytes,
    get_size_bytes,
)
from synth.rendering.job import RenderJob
from synth.scene.loader import Overrides
from synth.scene.lookup import find_scene
from synth.scene.schema import iter_entries
from synth.utils.disk_space import round_up_to_blocks
from synth.utils.errors import SynthError

_FRAMES_PER_SCENE = 1000
_MIN_INDEXED_FRAME_COUNT = 64  # so that object ids do not depend on a short run's length
_MIN_TARGET_VISIBLE_FRACTION = 0.1  # BOP's evaluation ignores objects below this
_PIXELS_PER_MASK_BYTE = 300  # in a PNG that is mostly zero


def _reduce_to_layout(manifest: Manifest) -> Manifest:
    """Return `manifest` with only the settings that affect object poses."""
    look_at = {"look_at": manifest.scene["camera"]["look_at"]}
    scene = {"objects": manifest.scene["objects"], "camera": look_at}
    return replace(manifest, scene=scene, generator=0)  # the records hold the sampled poses


def _open_render_job(context: ExportContext) -> RenderJob:
    """Load the dataset's scene and models. Raises `SynthError` if they are missing or changed."""
    if not (manifest := context.manifest):
        raise SynthError(
            f"bop needs poses and models, and {context.dataset.root} has no {MANIFEST_FILE_NAME}. "
            "Export the output of `synth render` or `synth merge`, or choose another format."
        )
    scene_argument = manifest.locate_scene()
    if not context.scene:
        try:
            find_scene(scene_argument)
        except SynthError:
            raise SynthError(
                f"bop needs the models, and the dataset's scene, {scene_argument}, is not "
                "found from the working directory. Pass it with --scene FILE."
            ) from None
    overrides = Overrides(seed=manifest.scene["seed"])
    render_job = RenderJob(context.scene or scene_argument, overrides, context.progress)
    layout = _reduce_to_layout(render_job.build_manifest(None))
    if differences := layout.describe_differences(_reduce_to_layout(manifest)):
        raise SynthError(
            f"{render_job.scene_argument} is not the scene that this dataset was rendered from: "
            f"{differences}. Pass that scene, with its original models, with --scene FILE."
        )
    render_job.library.convert_models()
    return render_job


def _format_pose(matrix: Floats, suffix: str) -> dict[str, list[float]]:
    return {
        f"cam_R_{suffix}": matrix[:3, :3].ravel().tolist(),
        f"cam_t_{suffix}": (matrix[:3, 3] * MM_PER_M).tolist(),
    }


def _format_camera(viewpoint: Viewpoint, depth_scale: float) -> dict[str, Any]:
    pinhole = viewpoint.pinhole
    matrix = [pinhole.fx, 0, pinhole.cx, 0, pinhole.fy, pinhole.cy, 0, 0, 1]
    return {
        "cam_K": matrix,
        "depth_scale": depth_scale,
        **_format_pose(viewpoint.cam_from_world, "w2c"),
    }


def _validate_origins(item: DatasetItem, record: Record, frame: FrameSpec) -> None:
    """Raise if a model's origin is not the one that the poses in `record` refer to."""
    if len(record["instances"]) != len(frame.instances):
        return  # the comparison of poses reports this
    for stored, (instance, body) in zip(
        record["instances"], iter_instance_bodies(frame), strict=True
    ):
        corners = [
            placement.compute_world_box_corners() for placement in body.get_local_placements()
        ]
        low, high = compute_bounds(np.concatenate(corners))
        offset_m = np.linalg.norm(np.mean(stored["bounds_m"], axis=0) - (low + high) / 2)
        if stored["entry"] == instance.entry and offset_m > np.linalg.norm(high - low):
            raise SynthError(
                f"bop cannot use the poses of {item.image_path}: they refer to an origin of "
                f"{instance.entry} that is {offset_m:.6g} m from its current one. Since that "
                "render, synth gives a new origin to a model over 1 km from its file's origin. "
                "Render the dataset again, or choose another format."
            )


def _iter_validated_frames(
    context: ExportContext, render_job: RenderJob, frame_indices: dict[DatasetItem, int]
) -> Iterator[FrameSpec]:
    """Yield each item's frame, checked against its record, and fill in `frame_indices`."""
    context.progress.start("Poses", len(context.dataset.items))
    for item in context.dataset.items:
        record = context.load_sample(item).record
        if "intrinsics" not in record["camera"]:
            raise context.make_missing_data_error(item, "poses")
        if any(record["camera"].get("distortion") or ()):
            raise SynthError(
                f"bop has only pinhole cameras, and {item.image_path} has lens distortion, so "
                "its poses would not match its masks. Render with `camera.effects.distortion` set "
                "to zeros, or choose another format. Nothing was exported."
            )
        frame = render_job.sample_frame(record["index"])
        _validate_origins(item, record, frame)
        sampled_poses = [instance.world_from_model for instance in frame.instances]
        recorded_poses = [instance["world_from_model"] for instance in record["instances"]]
        if len(sampled_poses) != len(recorded_poses) or not np.allclose(
            sampled_poses, recorded_poses, atol=1e-6
        ):
            raise SynthError(
                f"{item.image_path} has other poses than frame {frame.index} of "
                f"{render_job.scene_argument}. If it is from another run, remove it."
            )
        frame_indices[item] = frame.index
        yield frame
        context.progress.advance()
    yield from map(render_job.sample_frame, range(_MIN_INDEXED_FRAME_COUNT))


class _BopWriter:
    def __init__(self, context: ExportContext) -> None:
        self._context = context
        self._render_job = _open_render_job(context)
        entries = [key for key, _ in iter_entries(self._render_job.scene.objects)]
        self.frame_indices: dict[DatasetItem, int] = {}
        frames = _iter_validated_frames(context, self._render_job, self.frame_indices)
        self._object_index = BopObjectIndex(
            frames, entries, len(self._render_job.scene.class_names)
        )
        self._body_from_model: dict[int, Floats] = {}
        self.targets: dict[str, list[dict[str, int]]] = defaultdict(list)

    def write_models(self) -> None:
        context = self._context
        infos = {}
        descriptions: dict[int, dict[str, Any]] = {}
        context.make_directories("models")
        for obj_id, (entry, body) in sorted(self._object_index.objects.items()):
            model = build_model(body)
            context.write_file(f"models/obj_{obj_id:06d}.ply", model.ply)
            self._body_from_model[obj_id] = make_translation(model.centre_m)
            infos[obj_id] = model.info
            descriptions[obj_id] = {
                "class": self._render_job.scene.class_names[body.class_id],
                "entry": entry,
                "is_part": entry in self._object_index.non_rigid_entries,
                "centre_mm": (model.centre_m * MM_PER_M).tolist(),
            }
        context.write_json("models/models_info.json", infos)
        context.write_json("objects.json", descriptions)
        if non_rigid_classes := sorted(
            {
                description["class"]
                for description in descriptions.values()
                if description["is_part"]
            }
        ):
            context.progress.log_message(
                "These classes are not rigid, so each mesh is a separate object: "
                f"{', '.join(non_rigid_classes)}. See objects.json."
            )

    def write_scene(self, split: str, scene_id: int, samples: Iterator[ExportSample]) -> None:
        directory = f"{split}/{scene_id:06d}"
        self._context.make_directories(
            *(f"{directory}/{kind}" for kind in ("rgb", "mask", "mask_visib"))
        )
        cameras = {}
        poses = {}
        infos = {}
        for sample in samples:
            index = sample.record["index"]
            camera = sample.record["camera"]
            pinhole = Pinhole(*sample.size_wh, **camera["intrinsics"])
            viewpoint = Viewpoint(pinhole, np.array(camera["cam_from_world"]))
            self._context.images.add(sample.item.image_path, f"{directory}/rgb/{index:06d}")
            depth_scale = sample.record.get("depth_step_m", 1 / MM_PER_M) * MM_PER_M
            cameras[index] = _format_camera(viewpoint, depth_scale)
            poses[index], infos[index] = self._write_objects(sample, viewpoint, directory)
            counts = Counter(
                pose["obj_id"]
                for pose, info in zip(poses[index], infos[index], strict=True)
                if info["visib_fract"] >= _MIN_TARGET_VISIBLE_FRACTION
            )
            self.targets[split] += [
                {"im_id": index, "inst_count": count, "obj_id": obj_id, "scene_id": scene_id}
                for obj_id, count in sorted(counts.items())
            ]
        self._context.write_json("camera.json", vars(pinhole) | {"depth_scale": depth_scale})
        for name, content in (("camera", cameras), ("gt", poses), ("gt_info", infos)):
            self._context.write_json(f"{directory}/scene_{name}.json", content)

    def _copy_depth(self, sample: ExportSample, directory: str) -> Array | None:
        """Copy and return the depth image, or return None if the frame has none."""
        if "depth_step_m" not in sample.record:
            return None
        path = sample.item.get_sibling_path("depth", ".png")
        depth = read_frame_depth(path, sample.size_wh)
        self._context.make_directories(f"{directory}/depth")
        self._context.write_file(
            f"{directory}/depth/{sample.record['index']:06d}.png", path.read_bytes()
        )
        return depth

    def _write_objects(
        self, sample: ExportSample, viewpoint: Viewpoint, directory: str
    ) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Write the masks and depth. Return the entries of `scene_gt` and `scene_gt_info`."""
        index = sample.record["index"]
        depth = self._copy_depth(sample, directory)
        poses: list[dict[str, Any]] = []
        infos = []
        objects_by_instance = self._object_index.iter_objects(self._render_job.sample_frame(index))
        for instance, objects in zip(sample.record["instances"], objects_by_instance, strict=True):
            if not instance["mask"]:
                continue
            instance_mask = np.ascontiguousarray(masks.decode_mask(instance["mask"]))
            visible_masks = split_mask_by_body(
                viewpoint, [body for _, body in objects], instance_mask
            )
            for (obj_id, body), visible_mask in zip(objects, visible_masks, strict=True):
                if not (visible_px := int(np.count_nonzero(visible_mask))):
                    continue
                amodal_mask, amodal_box, amodal_px = compute_amodal_mask(
                    viewpoint, body, visible_mask
                )
                for kind, mask in (("mask", amodal_mask), ("mask_visib", visible_mask)):
                    self._context.write_file(
                        f"{directory}/{kind}/{index:06d}_{len(poses):06d}.png", _encode_mask(mask)
                    )
                pose = (
                    viewpoint.cam_from_world @ body.world_from_body @ self._body_from_model[obj_id]
                )
                poses.append({"obj_id": obj_id, **_format_pose(pose, "m2c")})
                valid_depths = amodal_mask if depth is None else depth[amodal_mask]
                infos.append(
                    {
                        "bbox_obj": amodal_box,
                        "bbox_visib": cv2.boundingRect(visible_mask.view(np.uint8)),
                        "px_count_all": amodal_px,
                        "px_count_valid": int(np.count_nonzero(valid_depths)),
                        "px_count_visib": visible_px,
                        "visib_fract": visible_px / amodal_px,
                    }
                )
        self._context.label_count += len(poses) - len(sample.labelled_instances)
        return poses, infos


def _encode_mask(mask: Bools) -> bytes:
    return cv2.imencode(".png", mask.view(np.uint8) * 255)[1].tobytes()


def _write_dataset(context: ExportContext) -> None:
    writer = _BopWriter(context)
    writer.write_models()
    sorted_samples = context.iter_samples(lambda item: (item.split, writer.frame_indices[item]))
    for (split, scene_id), samples in groupby(
        sorted_samples,
        lambda sample: (sample.item.split, sample.record["index"] // _FRAMES_PER_SCENE),
    ):
        writer.write_scene(split, scene_id, samples)
    for split, targets in writer.targets.items():
        if split != "train":
            context.write_json(f"{split}_targets_bop19.json", targets)
    if not any(context.directory.glob("*/*/depth")):
        context.progress.log_message(
            "The dataset has no depth. To export depth, render with --depth."
        )


def _estimate_item_bytes(context: ExportContext, item: DatasetItem) -> int:
    sample = context.load_sample(item)
    width, height = sample.size_wh
    mask_count = 2 * len(sample.record["instances"])  # visible and amodal
    mask_bytes = mask_count * round_up_to_blocks(width * height // _PIXELS_PER_MASK_BYTE)
    depth_bytes = get_size_bytes(item.get_sibling_path("depth", ".png"))
    return estimate_image_and_label_bytes(context, item) + mask_bytes + depth_bytes


EXPORTER = Exporter(_write_dataset, estimate_item_bytes=_estimate_item_bytes, accepts_scene=True)
