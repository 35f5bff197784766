"""Samples a complete frame specification from the scene, its seed and the frame index."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from synth.cad.model import Model
from synth.core.camera import Camera
from synth.core.frame_spec import FrameSpec
from synth.core.geometry import Floats
from synth.sampling.camera import (
    FramingSphere,
    compute_framing_sphere,
    extend_far_plane,
    sample_camera,
    sample_camera_effects,
)
from synth.sampling.distractors import DistractorSampler
from synth.sampling.environment import EnvironmentImages, sample_environment
from synth.sampling.object_counts import compute_class_statistics, sample_object_counts
from synth.sampling.object_group import (
    ObjectGroup,
    UnplacedObject,
    compute_ground_height,
    merge_groups,
)
from synth.sampling.objects import ObjectSampler
from synth.sampling.placement import (
    FrustumPlacer,
    OrientedObject,
    PlacementSolver,
    sample_orientation,
    sample_support,
)
from synth.scene.schema import Environment, Scene

# Increment it whenever the same resolved scene would give different frames or labels.
GENERATOR_VERSION = 4
_MAX_FIXED_OCCLUSION_TARGETS = 8


@dataclass(frozen=True)
class _LayoutSampler:
    """Samples one frame's objects and camera pose, which depend on each other."""

    scene: Scene
    models: Mapping[str, Model]
    frame_index: int
    pose_rng: Generator
    material_rng: Generator
    camera_rng: Generator
    distractor_rng: Generator
    # The copies that fit neither their `position` ranges nor the view, by entry key.
    unplaced_counts: Counter[str] = field(default_factory=Counter, init=False)

    def sample_layout(self) -> tuple[ObjectGroup, Camera, float]:
        """Return the objects, the camera and the Z coordinate of the ground."""
        scene = self.scene
        environment = scene.environment
        framed_index = None
        if environment and any(entry.is_scattered for entry in scene.objects):
            scene, framed_index = sample_object_counts(
                scene, environment, self.models, self.frame_index, self.pose_rng
            )
        sampler = ObjectSampler(scene, self.models, self.pose_rng, self.material_rng)
        group, copies = sampler.sample_objects()
        self.unplaced_counts.update(sampler.unplaced_counts)
        if environment and (copies or environment.clutter[1]):
            return self._sample_in_view(environment, group, copies, framed_index)
        if copies:
            group, camera = self._sample_clustered(group, copies)
        else:
            camera = self._sample_camera(group, compute_framing_sphere(group))
        return group, camera, compute_ground_height(group.placements)

    def _sample_camera(self, group: ObjectGroup, sphere: FramingSphere) -> Camera:
        return sample_camera(
            self.scene, group.placements, sphere, self.frame_index, self.camera_rng
        )

    def _find_centre_xy(self, solver: PlacementSolver, radius_m: float) -> Floats:
        if look_at := self.scene.camera.look_at:
            return np.array(look_at[:2])
        centre_xy = solver.find_work_surface(radius_m)
        return np.zeros(2) if centre_xy is None else centre_xy

    def _sample_clustered(
        self, fixed_group: ObjectGroup, copies: list[UnplacedObject]
    ) -> tuple[ObjectGroup, Camera]:
        """Place `copies` close together, and then aim the camera at them."""
        solver = PlacementSolver(fixed_group, self.pose_rng)
        objects = [sample_orientation(copy, None, "ground", self.pose_rng) for copy in copies]
        max_radius = max(obj.radius for obj in objects)
        solver.place_clustered(objects, self._find_centre_xy(solver, max_radius))
        group = solver.group
        sphere = compute_framing_sphere(group)
        camera = self._sample_camera(group, sphere)
        target = np.array(self.scene.camera.look_at or sphere.centre)
        placer = FrustumPlacer(solver, camera, target, None, self.pose_rng)
        for copy, (obj, position) in zip(copies, list(solver.placed), strict=True):
            self._keep_in_view(placer, copy, obj, position)
        self.unplaced_counts.update(placer.unplaced_counts)
        return solver.group, camera

    def _keep_in_view(
        self, placer: FrustumPlacer, copy: UnplacedObject, obj: OrientedObject, position: Floats
    ) -> None:
        """Move `obj` into view if it is labelled and its entry has an explicit `count`."""
        if self.scene.objects[copy.entry_index].count and copy.group.instances:
            placer.move_into_view(obj, position, f"objects[{copy.entry_index}]")

    def _sample_framing_sphere(
        self,
        fixed_group: ObjectGroup,
        objects: list[OrientedObject],
        framed_objects: list[OrientedObject],
        solver: PlacementSolver,
    ) -> FramingSphere:
        if fixed_group.instances or not any(entry.is_scattered for entry in self.scene.objects):
            return compute_framing_sphere(fixed_group)
        radius = height = compute_class_statistics(self.scene, self.models).radius_m
        scattered_count = 1.0
        if labelled := [obj for obj in objects if obj.group.instances]:
            # Framing a random object gives close-ups of both small and large classes.
            candidates = framed_objects or labelled
            framed = candidates[self.pose_rng.integers(len(candidates))]
            radius, height = framed.size, framed.height
            scattered_count = sum((obj.size / radius) ** 2 for obj in labelled)
        centre_xy = self._find_centre_xy(solver, radius)
        support_z = np.median(solver.measure_heights(centre_xy, radius))
        return FramingSphere(np.r_[centre_xy, support_z + height / 2], radius, scattered_count)

    def _sample_in_view(
        self,
        environment: Environment,
        fixed_group: ObjectGroup,
        copies: list[UnplacedObject],
        framed_index: int | None,
    ) -> tuple[ObjectGroup, Camera, float]:
        """Sample the camera, and then place `copies` and the distractors in its view."""
        rng, settings = self.pose_rng, self.scene.camera
        supports = [sample_support(environment, rng) for _ in copies]
        queue = [
            (sample_orientation(copy, environment, support, rng), support, copy)
            for copy, support in zip(copies, supports, strict=True)
        ]
        objects = [obj for obj, _, _ in queue]
        framed_objects = [obj for obj, _, copy in queue if copy.entry_index == framed_index]
        solver = PlacementSolver(fixed_group, rng)
        sphere = self._sample_framing_sphere(fixed_group, objects, framed_objects, solver)
        camera = self._sample_camera(fixed_group, sphere)
        target = np.array(settings.look_at or sphere.centre)
        placer = FrustumPlacer(solver, camera, target, settings.orbit.radius, rng)
        looks_down = settings.look_at and placer.eye[2] > target[2]
        if looks_down and not fixed_group.placements and not placer.is_ground_visible():
            solver.ground_z = float(target[2])  # `look_at` is on a table that has no model
        statistics = compute_class_statistics(self.scene, self.models)
        radius_m = sphere.radius_m if framed_objects else statistics.radius_m
        labelled = merge_groups([fixed_group, *(obj.group for obj in objects)]).labelled_placements
        distractors = DistractorSampler(
            environment, statistics.shape_index, radius_m, placer, self.distractor_rng, labelled
        )
        spread = rng.uniform(0.45, 1)
        # The framed object is placed first, and the others in order of decreasing size.
        queue.sort(key=lambda item: (item[0].size != sphere.radius_m, -item[0].size))

        def place_objects(*, is_stacked: bool) -> None:
            for obj, support, copy in queue:
                is_selected = (support == "stacked") == is_stacked
                if is_selected and not placer.place_with_fallback(obj, support, spread):
                    self._keep_in_view(placer, copy, *solver.placed[-1])

        place_objects(is_stacked=False)
        occlusion_targets = list(solver.placed)
        distractors.place_resting(spread)
        place_objects(is_stacked=True)
        self.unplaced_counts.update(placer.unplaced_counts)
        placements_by_id = fixed_group.group_by_pass_id()
        for instance in fixed_group.instances[:_MAX_FIXED_OCCLUSION_TARGETS]:
            obj = OrientedObject.from_group(ObjectGroup(tuple(placements_by_id[instance.pass_id])))
            occlusion_targets.append((obj, obj.anchor))
        distractors.place_floating(occlusion_targets)
        return solver.group, camera, solver.ground_z


def sample_frame(
    scene: Scene, models: Mapping[str, Model], images: EnvironmentImages, index: int
) -> FrameSpec:
    """Return frame `index`, which depends on no other frame."""
    # With independent streams, a change to the lighting settings moves no object.
    *layout_rngs, environment_rng, effects_rng, noise_rng = np.random.default_rng(
        [index, scene.seed]
    ).spawn(7)
    sampler = _LayoutSampler(scene, models, index, *layout_rngs)
    group, camera, ground_z = sampler.sample_layout()
    camera = extend_far_plane(camera, group.placements)
    camera = sample_camera_effects(scene, models, camera, effects_rng)
    environment = sample_environment(
        scene.environment, images, group, ground_z, camera, environment_rng
    )
    return FrameSpec(
        index=index,
        noise_seed=int(noise_rng.integers(2**31)),
        placements=group.placements,
        instances=group.instances,
        camera=camera,
        environment=environment,
        samples=scene.samples,
        unplaced_counts=dict(sampler.unplaced_counts),
    )
