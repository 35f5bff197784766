"""Transmittance and refraction at ray hits. This mirrors the shaders in `synth.blender`."""

from dataclasses import dataclass, replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from synth.core.frame_spec import MaterialOverride, Placement
from synth.core.geometry import Array, Bools, Floats, Ints
from synth.core.mesh import Channel, Mesh, MeshMaterial, decode_texture
from synth.procedural.meshes import DistractorMesh

_GLASS_IOR = 1.5
_MAX_CLEAR_ROUGHNESS = 0.3
_FROSTED_ROUGHNESS = 0.7
_NORMAL_REFLECTANCE = 0.04
_ALPHA_SAMPLE_COUNT = 4096
_MIN_SOLID_ALPHA = 0.02  # a surface with less alpha is invisible, and counts as a hole


@dataclass(frozen=True)
class Interaction:
    """The result of `n` ray hits."""

    transmittances: Floats  # the fraction of light that continues, without being scattered
    directions: Floats  # (n, 3): unit vectors after refraction
    normals: Floats  # (n, 3): geometric unit normals, on the side to which the ray continues
    is_solid: Bools  # False in holes and on invisible surfaces


class _MeshData:
    """The arrays of one mesh that shading reads, loaded once."""

    def __init__(self, mesh: Mesh) -> None:
        self.material_indices = mesh.read_array("surface_of_triangle")
        self.normals = mesh.read_array("normals")
        self.arrays: dict[str, Array] = {}
        # A hole has under half of the material's maximum alpha, which may itself be translucent.
        self.solid_alphas = np.zeros(len(mesh.materials))
        rng = np.random.default_rng(0)
        for index, material in enumerate(mesh.materials):
            triangle_indices = np.flatnonzero(self.material_indices == index)
            if material.has_alpha_map and len(triangle_indices):
                alphas = mesh.sample_opacity(
                    rng.choice(triangle_indices, _ALPHA_SAMPLE_COUNT),
                    rng.dirichlet([1, 1, 1], _ALPHA_SAMPLE_COUNT)[:, 1:],
                )
                self.solid_alphas[index] = max(float(alphas.max()) / 2, _MIN_SOLID_ALPHA)


_mesh_data: WeakKeyDictionary[Mesh, _MeshData] = WeakKeyDictionary()


def _apply_override(material: MeshMaterial, override: MaterialOverride) -> MeshMaterial:
    """Return `material` with the scene's overrides, and without the maps that they replace."""
    changes: dict[str, object] = {}
    if override.opacity is not None:
        changes |= {"opacity": override.opacity, "transmission": 0.0}
    elif material.alpha_cutoff is not None and not material.has_alpha_map:
        changes["opacity"] = float(material.opacity >= material.alpha_cutoff)
    if override.shader == "glass":
        changes |= {"transmission": 1.0, "ior": _GLASS_IOR}
    for name in ("rgb", "roughness", "metal"):
        if (value := getattr(override, name)) is not None:
            changes[name] = value
    maps = tuple(entry for entry in material.maps if entry.channel not in changes)
    return replace(material, maps=maps, **changes)  # type: ignore[arg-type]


def _compute_clarity(roughness: Floats | float) -> Floats:
    """Return the fraction of the transmitted light that still forms an image."""
    limits = _MAX_CLEAR_ROUGHNESS, _FROSTED_ROUGHNESS
    return np.asarray(np.interp(roughness, limits, (1, 0)))


def _may_transmit(material: MeshMaterial) -> bool:
    """Return whether `material` is clear glass anywhere. Maps can only lower their factors."""
    roughness = 0 if material.get_map("roughness") else material.roughness
    is_metal = material.metal == 1 and not material.get_map("metal")
    return bool(material.transmission and not is_metal and _compute_clarity(roughness))


def _normalise(vectors: Floats) -> Floats:
    return np.asarray(
        vectors / (np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None] + 1e-300)
    )


def _refract(directions: Floats, normals: Floats, ior_ratios: Floats) -> tuple[Floats, Floats]:
    """Apply Snell's law, with `normals` along the rays and `ior_ratios` as incident over exit.

    Returns:
        The refracted directions, and the Fresnel transmittances by Schlick's approximation.
    """
    incident_cosines = np.einsum("ij,ij->i", directions, normals).clip(0, 1)
    exit_cosines = np.sqrt((1 - ior_ratios**2 * (1 - incident_cosines**2)).clip(0))
    normal_parts = (exit_cosines - ior_ratios * incident_cosines)[:, None] * normals
    grazing = (1 - np.minimum(incident_cosines, exit_cosines)) ** 5  # 1 in total reflection
    transmittances = (1 - _NORMAL_REFLECTANCE) * (1 - grazing)
    return ior_ratios[:, None] * directions + normal_parts, transmittances


class ClearPlacement:
    """A placement that has a see-through surface: translucent, transmissive or cut out."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._materials = [
            _apply_override(material, placement.material_override)
            for material in placement.mesh.materials
        ]
        self.has_holes = any(
            material.has_alpha_map or material.opacity < _MIN_SOLID_ALPHA
            for material in self._materials
        )
        self.refracts = any(
            _may_transmit(material) and material.ior != 1 for material in self._materials
        )

    @staticmethod
    def from_placement(placement: Placement, min_transmittance: float) -> ClearPlacement | None:
        """Return None if nothing can be seen through `placement`."""
        override = placement.material_override
        if isinstance(placement.mesh, DistractorMesh):
            return None
        is_overridden = override.opacity is not None or override.shader == "glass"
        if not is_overridden and not any(
            material.opacity < 1 or material.transmission or material.has_alpha_map
            for material in placement.mesh.materials
        ):
            return None
        candidate = ClearPlacement(placement)
        is_clear = candidate.has_holes or any(
            1 - material.opacity >= min_transmittance or _may_transmit(material)
            for material in candidate._materials
        )
        return candidate if is_clear else None

    @cached_property
    def _data(self) -> _MeshData:
        mesh = self._placement.mesh
        if mesh not in _mesh_data:
            _mesh_data[mesh] = _MeshData(mesh)
        return _mesh_data[mesh]

    def _sample_channel(
        self, material: MeshMaterial, channel: Channel, triangle_indices: Ints, weights: Floats
    ) -> Floats | float:
        factor: float = getattr(material, channel)
        if not (texture_map := material.get_map(channel)):
            return factor
        arrays, mesh = self._data.arrays, self._placement.mesh
        if texture_map.image not in arrays:
            arrays[texture_map.image] = decode_texture(mesh.read_array(texture_map.image))
        if texture_map.uv_array not in arrays:
            arrays[texture_map.uv_array] = mesh.read_array(texture_map.uv_array)
        uvs = np.einsum("ij,ijk->ik", weights, arrays[texture_map.uv_array][triangle_indices])
        pixels = arrays[texture_map.image][..., texture_map.component or 0]
        return factor * texture_map.sample(pixels, uvs)

    def _sample_materials(
        self, triangle_indices: Ints, weights: Floats
    ) -> tuple[Floats, Floats, Floats, Bools]:
        """Return each hit's alpha, clear transmission and IOR, and whether it is solid."""
        material_indices = self._data.material_indices[triangle_indices]
        alphas = np.array([material.opacity for material in self._materials], float)[
            material_indices
        ]
        iors = np.array([material.ior for material in self._materials], float)[material_indices]
        transmissions = np.zeros(len(alphas))
        is_solid = alphas >= _MIN_SOLID_ALPHA
        for material_index in np.unique(material_indices):
            material = self._materials[material_index]
            selected = material_indices == material_index
            hits = triangle_indices[selected], weights[selected]
            if material.has_alpha_map:
                file_alphas = self._placement.mesh.sample_opacity(hits[0], hits[1][:, 1:])
                is_solid[selected] = file_alphas >= self._data.solid_alphas[material_index]
                alphas[selected] = file_alphas * (self._placement.material_override.opacity or 1)
            if _may_transmit(material):
                transmissions[selected] = (
                    self._sample_channel(material, "transmission", *hits)
                    * (1 - self._sample_channel(material, "metal", *hits))
                    * _compute_clarity(self._sample_channel(material, "roughness", *hits))
                    # A tint only dims the image, and sRGB encoding is about a square root.
                    * max(material.rgb) ** 0.5
                )
        return alphas, transmissions, iors, is_solid

    def interact(
        self, triangle_indices: Ints, barycentric_uv: Floats, directions: Floats
    ) -> Interaction:
        """Follow rays of unit `directions` through their hits, each along its brighter path."""
        mesh = self._placement.mesh
        weights = np.column_stack([1 - barycentric_uv.sum(axis=1), barycentric_uv])
        alphas, transmissions, iors, is_solid = self._sample_materials(triangle_indices, weights)

        normal_matrix = np.linalg.inv(self._placement.world_from_mesh[:3, :3])
        corner_indices = mesh.triangles[triangle_indices]
        first, second, third = mesh.vertices[corner_indices.T].astype(float)
        normals = _normalise(np.cross(second - first, third - first) @ normal_matrix)
        sides = np.where(np.einsum("ij,ij->i", directions, normals) > 0, 1.0, -1.0)  # 1 is an exit
        normals *= sides[:, None]

        transmittances = 1 - alphas
        if transmissions.any():
            smooth_normals = np.einsum("ij,ijk->ik", weights, self._data.normals[corner_indices])
            smooth_normals = _normalise(smooth_normals @ normal_matrix) * sides[:, None]
            refracted, fresnel = _refract(directions, smooth_normals, iors**sides)
            transmitted = alphas * transmissions * fresnel
            is_refracted = (iors != 1) & (transmitted > transmittances)
            directions = np.where(is_refracted[:, None], _normalise(refracted), directions)
            transmittances = np.where(
                iors == 1, transmittances + transmitted, np.maximum(transmittances, transmitted)
            )
        return Interaction(transmittances, directions, normals, is_solid)
