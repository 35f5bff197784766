"""Loads all models of one scene."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from synth.blender.client import BlenderClient
from synth.blender.protocol import DecimateRequest
from synth.cad.conversion import ConversionTask, ModelFileIndex, run_conversions
from synth.cad.coplanar_visuals import separate_visuals
from synth.cad.formats import FORMATS_BY_SUFFIX
from synth.cad.mesh_builder import MeshBuilder
from synth.cad.model import Model, ModelComponent, PartAssignment, PartMatcher, strip_copy_suffix
from synth.cad.origins import relocate_far_models
from synth.cad.urdf import Visual, read_urdf
from synth.core.assembly import Assembly, AssemblyMetadata
from synth.core.colour import is_exporter_default
from synth.core.frame_spec import MaterialOverride
from synth.core.geometry import METRES_PER_UNIT, Floats, format_unit, make_translation
from synth.core.mesh import Mesh
from synth.scene.schema import MAX_COPIES, Entry, Part, Scene, iter_entries
from synth.utils.cache import CachedFile
from synth.utils.errors import SynthError, suggest_choice

_MAX_PART_NAMES_SHOWN = 12
_MAX_MODEL_NAMES_SHOWN = 5
_MAX_EXEMPT_TRIANGLES = 500  # a robot's mesh of this size is not decimated
_JOINT_LIMIT_TOLERANCE = 0.01  # of the range; URDF limits are rounded radians
_MAX_UNITLESS_SIZE_M = 10


def _compute_ros_correction(visual: Visual) -> Floats:
    """Return the transform that reverts the unit and the up axis that ROS would ignore."""
    metadata, model_format = visual.source.assembly.metadata, visual.source.format
    model = Model("", unit_m=metadata.unit_m, up=metadata.up)
    return model.compute_import_transform(model_format.ros_units, model_format.ros_up)


def _attach_to_link(component: ModelComponent, visual: Visual) -> ModelComponent:
    pose = visual.link_from_file @ _compute_ros_correction(visual) @ component.link_from_mesh
    component = replace(component, link=visual.link, link_from_mesh=pose)
    override = visual.material_override
    if component.colourless and override.rgb:  # as in RViz, a mesh's colours take precedence
        colourless = is_exporter_default(override.rgb)
        return replace(component, material_override=override, colourless=colourless)
    if visual.source.request.texture_path:  # the override then holds only an opacity
        return replace(component, material_override=override)
    return component


@dataclass(frozen=True)
class ModelLoader:
    """Builds a `Model`. Most members need the tasks of `list_import_tasks` to have been run."""

    display_name: str  # for error messages
    model: Model  # without components
    visuals: list[Visual]  # a mesh file has one
    is_robot: bool
    robot_warnings: Sequence[str] = ()

    @staticmethod
    def from_path(path: Path, file_index: ModelFileIndex, error_prefix: str = "") -> ModelLoader:
        """Validate and hash a model. `error_prefix` locates its entry in a scene file."""
        display_name = f"{error_prefix}{path}"
        model_format = FORMATS_BY_SUFFIX.get(path.suffix.lower())
        try:
            if model_format and not model_format.importer:
                robot = read_urdf(path, file_index)
                model = Model(robot.digest, joints=robot.joints)
                return ModelLoader(display_name, model, robot.visuals, True, robot.warnings)
            visual = Visual(file_index.load_file(path), "", np.eye(4), MaterialOverride())
        except (SynthError, OSError) as error:
            raise SynthError(f"{error_prefix}{error}") from None
        return ModelLoader(display_name, Model(visual.source.digest), [visual], False)

    def _get_display_name(self, visual: Visual) -> str:
        if self.is_robot:
            return f"{self.display_name}: {visual.source.request.path}"
        return self.display_name

    def list_import_tasks(self) -> list[ConversionTask]:
        return [
            ConversionTask(
                visual.source.request,
                visual.source.assembly,
                self._get_display_name(visual),
                visual.source.format.needs_isolation,
            )
            for visual in self.visuals
        ]

    @property
    def assemblies(self) -> list[Assembly]:
        return [visual.source.assembly for visual in self.visuals]

    @property
    def metadata(self) -> list[AssemblyMetadata]:
        return [assembly.metadata for assembly in self.assemblies]

    @property
    def triangle_count(self) -> int:
        return sum(metadata.triangles for metadata in self.metadata)

    @property
    def missing_textures(self) -> list[str]:
        return sorted({name for metadata in self.metadata for name in metadata.missing_textures})

    @property
    def warnings(self) -> list[str]:
        """The dropped material features, and the defects that the import could not repair."""
        materials = [material for assembly in self.assemblies for material in assembly.materials]
        features = sorted({name for material in materials for name in material.dropped_features})
        warnings = [f"Its materials render without {'; '.join(features)}."] if features else []
        warnings += self.robot_warnings
        warnings += [warning for metadata in self.metadata for warning in metadata.warnings]
        return list(dict.fromkeys(warnings))

    def plan_decimation(self, max_triangles: int | None) -> dict[str, ConversionTask]:
        """Return tasks by source assembly name. A robot's meshes share `max_triangles`."""
        if max_triangles is None or self.triangle_count <= max_triangles:
            return {}
        counted = [(visual, visual.source.assembly.metadata.triangles) for visual in self.visuals]
        selected = [(visual, count) for visual, count in counted if count > _MAX_EXEMPT_TRIANGLES]
        selected_count = sum(count for _, count in selected)
        budget = max_triangles - (self.triangle_count - selected_count)
        if budget <= 0 or not selected:
            selected = counted
            selected_count = self.triangle_count
            budget = max_triangles
        tasks = {}
        for visual, count in selected:
            source = visual.source.assembly
            request = DecimateRequest(source, budget * count // selected_count)
            target = Assembly(source.name.replace(".whole.", f".{request.max_triangles}."))
            tasks[source.name] = ConversionTask(request, target, self._get_display_name(visual))
        return tasks

    def build_model(
        self, meshes: dict[str, Mesh], parts: Mapping[str, Part], max_triangles: int | None = None
    ) -> Model:
        """Return the model with its components. The tasks of `plan_decimation` must have been run.

        Args:
            meshes: The meshes that are already built, by name. New ones are added.
            parts: The entry's `parts` rules.
            max_triangles: The entry's triangle budget.
        """
        tasks = self.plan_decimation(max_triangles)
        assemblies = [
            Assembly(tasks[assembly.name].target.name) if assembly.name in tasks else assembly
            for assembly in self.assemblies
        ]
        if self.is_robot:
            assemblies = separate_visuals(assemblies, self._compute_rest_poses())
        matcher = PartMatcher(parts)
        components = []
        for index, (visual, assembly) in enumerate(zip(self.visuals, assemblies, strict=True)):
            link_assignment = matcher.assign_part(visual.link, (visual.link,), PartAssignment())
            assignments = matcher.assign_nodes(assembly.metadata, index, link_assignment)
            file_from_assembly = make_translation(assembly.metadata.origin)
            for component in MeshBuilder(assembly, meshes).build_components(assignments):
                posed = replace(
                    component, link_from_mesh=file_from_assembly @ component.link_from_mesh
                )
                components.append(_attach_to_link(posed, visual) if self.is_robot else posed)
        if matcher.unmatched_rules:
            rule = min(matcher.unmatched_rules)
            hint = self._suggest_part_name(rule)
            raise SynthError(f"{self.display_name} has no part '{rule}'. {hint}")
        model = replace(self.model, components=tuple(components))
        if self.is_robot:
            return replace(model, unit_m=1.0, up="z")
        return replace(model, unit_m=self.metadata[0].unit_m, up=self.metadata[0].up)

    def _compute_rest_poses(self) -> list[Floats]:
        """Return each visual's `robot_from_assembly`, with every free joint at 0."""
        robot_from_link = self.model.compute_link_poses({})
        return [
            robot_from_link.get(visual.link, np.eye(4))
            @ visual.link_from_file
            @ _compute_ros_correction(visual)
            @ make_translation(visual.source.assembly.metadata.origin)
            for visual in self.visuals
        ]

    def _suggest_part_name(self, rule: str) -> str:
        names = [visual.link for visual in self.visuals]
        names += [strip_copy_suffix(name) for metadata in self.metadata for name in metadata.names]
        names = [name for name in dict.fromkeys(names) if name]
        hint = suggest_choice(rule, names)
        is_too_long = len(names) > _MAX_PART_NAMES_SHOWN and hint.startswith("Choose")
        return "`synth inspect` lists its parts." if is_too_long else hint


def _validate_joints(entry: Entry, model: Model, error_prefix: str) -> None:
    joints = model.free_joints
    for name, (low, high) in entry.joints.items():
        if not (joint := joints.get(name)):
            hint = suggest_choice(name, joints) if joints else "Remove 'joints'."
            raise SynthError(f"{error_prefix}{entry.model} has no free joint '{name}'. {hint}")
        lower, upper = joint.limits or (0, 0)
        tolerance = _JOINT_LIMIT_TOLERANCE * (upper - lower)
        if not (joint.is_continuous or lower - tolerance <= low <= high <= upper + tolerance):
            unit = "metres" if joint.is_prismatic else "degrees"
            raise SynthError(
                f"{error_prefix}'{name}' is {low:g} to {high:g}; expected a range within "
                f"{lower:.4g} to {upper:.4g} {unit}."
            )


class ModelLibrary:
    """Validates and hashes a scene's model files. `convert_models` then builds their meshes."""

    def __init__(self, scene: Scene, scene_path: Path) -> None:
        self.models: dict[str, Model] = {}  # by `Entry.model_key`
        self._scene = scene
        self._scene_path = scene_path
        self._meshes: dict[str, Mesh] = {}
        self._origin_warnings: list[str] = []
        self._entry_loaders: list[tuple[Entry, ModelLoader]] = []
        file_index = ModelFileIndex()
        loaders: dict[str, ModelLoader] = {}
        for key, entry in iter_entries(scene.objects):
            if not entry.model:
                continue
            if entry.model_key not in loaders:
                loaders[entry.model_key] = ModelLoader.from_path(
                    scene_path.parent / entry.model, file_index, f"{scene_path}: {key}.model: "
                )
            loader = loaders[entry.model_key]
            self.models[entry.model_key] = loader.model
            self._entry_loaders.append((entry, loader))
            _validate_joints(entry, loader.model, f"{scene_path}: {key}.joints: ")

    def convert_models(self, blender: BlenderClient | None = None) -> None:
        """Complete `models`. If `blender` is None, a process is started on a cache miss."""
        tasks = [task for _, loader in self._entry_loaders for task in loader.list_import_tasks()]
        run_conversions(tasks, blender)
        tasks = []
        for entry, loader in self._entry_loaders:
            if loader.missing_textures and not entry.material.hsv:
                raise SynthError(
                    f"{loader.display_name} needs the texture {', '.join(loader.missing_textures)}"
                    ", which is missing or corrupt. Put it in the model's directory, or give the "
                    "object a 'material.hsv'."
                )
            tasks += loader.plan_decimation(entry.max_triangles).values()
        run_conversions(tasks, blender)
        for entry, loader in self._entry_loaders:
            if not self.models[entry.model_key].components:
                model = loader.build_model(self._meshes, entry.parts, entry.max_triangles)
                self.models[entry.model_key] = model
        relocated, warnings = relocate_far_models(self._scene, self.models)
        self.models |= relocated
        self._origin_warnings += warnings
        if (label_count := self._count_max_part_labels(self._scene.objects)) > MAX_COPIES:
            raise SynthError(
                f"{self._scene_path}: 'parts' gives a frame up to {label_count} labels; expected "
                f"at most {MAX_COPIES}. Name fewer parts, or lower 'count'."
            )

    @property
    def cached_files(self) -> list[CachedFile]:
        """The files that another machine needs besides `models`, after `convert_models`."""
        return list(self._meshes.values())

    def list_warnings(self) -> list[str]:
        """Return the warnings about the models, after `convert_models`."""
        warnings = [
            warning
            for entry, loader in self._entry_loaders
            for warning in self._iter_entry_warnings(entry, loader)
        ]
        warnings += self._origin_warnings
        if self._scene.environment:
            warnings += self._iter_randomisation_warnings()
        return list(dict.fromkeys(warnings))

    def _iter_randomisation_warnings(self) -> Iterator[str]:
        for entry in self._scene.objects:
            if entry.model and entry.is_scattered and not (entry.has_class or entry.count):
                yield (
                    f"{entry.model} has no class and no position, so it is scattered in random "
                    "poses. If it is scenery, add 'position: [0, 0, 0]'; if not, add a 'count'."
                )
        names = [str(entry.model) for entry, _ in self._entry_loaders if self._lacks_colour(entry)]
        if names := list(dict.fromkeys(names)):
            name_list = ", ".join(names[:_MAX_MODEL_NAMES_SHOWN])
            if len(names) > _MAX_MODEL_NAMES_SHOWN:
                name_list += f" and {len(names) - _MAX_MODEL_NAMES_SHOWN} more"
            yield (
                f"Surfaces of {name_list} have no colour, or only their exporter's default. They "
                "get random materials until `synth match` or 'material.hsv' gives them one."
            )

    def _lacks_colour(self, entry: Entry) -> bool:
        return any(
            component.colourless and not entry.resolve_material(component.material_rule).hsv
            for component in self.models[entry.model_key].components
        )

    def _iter_entry_warnings(self, entry: Entry, loader: ModelLoader) -> Iterator[str]:
        model, metadata = self.models[entry.model_key], loader.metadata[0]
        if model.unit_m and entry.units and format_unit(model.unit_m) != entry.units:
            scale = METRES_PER_UNIT[entry.units] / model.unit_m
            yield (
                f"{entry.model} declares its unit as {format_unit(model.unit_m)}. The scene's "
                f"'units: {entry.units}' scales it by {scale:.4g}."
            )
        if (mtl_name := metadata.missing_library) and self._lacks_colour(entry):
            yield f"{entry.model} takes its colours from {mtl_name}, which is missing."
        yield from (f"{entry.model}: {warning}" for warning in loader.warnings)
        size = max(metadata.extents)
        if not (model.unit_m or entry.units) and size > _MAX_UNITLESS_SIZE_M:
            yield (
                f"{entry.model} declares no unit, and as metres it is {size:.4g} m long. "
                "If that is wrong, add 'units: mm'."
            )
        if loader.plan_decimation(entry.max_triangles):
            count = sum(len(component.mesh.triangles) for component in model.components)
            yield f"{entry.model} is reduced from {loader.triangle_count:,} triangles to {count:,}."

    def _count_max_part_labels(self, entries: Sequence[Entry]) -> int:
        total = 0
        for entry in entries:
            components = self.models[entry.model_key].components if entry.model else ()
            count = len({component.label for component in components if component.label})
            count += max((self._count_max_part_labels([item]) for item in entry.one_of), default=0)
            total += entry.count_range[1] * (count + self._count_max_part_labels(entry.children))
        return total
