"""The description of one frame, as plain data. It is sampled, then rendered and annotated."""

from dataclasses import dataclass, field
from typing import Literal

from synth.core.camera import Camera
from synth.core.colour import Rgb
from synth.core.geometry import Floats, transform_points
from synth.core.mesh import Mesh
from synth.utils.cache import CachedFile

BACKGROUND_ID = 0
SCENERY_ID = 1
FIRST_INSTANCE_ID = 2
MAX_LAMPS = 6

MaterialPreset = Literal["plastic", "painted", "rubber", "metal", "brushed_metal", "glass"]


@dataclass(frozen=True)
class MaterialOverride:
    """Overrides of a model file's materials. None keeps the file's value."""

    rgb: Rgb | None = None  # linear
    roughness: float | None = None
    metal: float | None = None
    opacity: float | None = None
    shader: Literal["brushed", "glass", "grained", "printed"] | None = None


@dataclass(frozen=True)
class Placement:
    """One mesh in the world. `pass_id` is its value in the id pass."""

    mesh: Mesh
    world_from_mesh: Floats
    material_override: MaterialOverride
    pass_id: int

    def compute_world_vertices(self) -> Floats:
        return transform_points(self.world_from_mesh, self.mesh.vertices)

    def compute_world_box_corners(self) -> Floats:
        return transform_points(self.world_from_mesh, self.mesh.box_corners)


@dataclass(frozen=True)
class Instance:
    """One labelled object. It consists of the placements that share its `pass_id`."""

    pass_id: int
    class_id: int
    entry: str  # where the scene file defines it, such as "objects[2].children[0]"
    world_from_model: Floats  # rigid; the model's frame is in metres with Z up
    joints: dict[str, float]  # degrees or metres
    keypoints: dict[str, tuple[float, float, float]]  # in the model's frame


@dataclass(frozen=True)
class Lamp:
    direction: Floats  # a unit vector towards the lamp
    strength: float  # 1 gives a radiance of 1 on a white surface that faces the lamp
    temperature_k: float
    diameter_deg: float


@dataclass(frozen=True)
class TextureSpec:
    """A procedural texture generated from `seed`, or the user's image `file`."""

    seed: int
    file: CachedFile | None = None


@dataclass(frozen=True)
class Floor:
    world_from_square: Floats  # the square spans -1 to 1 in X and Y
    rgb: Rgb  # used if `texture` is None
    roughness: float
    texture: TextureSpec | None
    tile_m: float | None  # the texture's width; None projects it to fill the camera's view


@dataclass(frozen=True)
class EnvironmentSpec:
    """Lights, floor and background. The defaults give only uniform white light."""

    hdri: str | CachedFile | None = None
    hdri_rotation_deg: float = 0.0
    ambient_rgb: Rgb = (1.0, 1.0, 1.0)  # the HDRI's mean radiance from above
    lamps: tuple[Lamp, ...] = ()
    floor: Floor | None = None
    background: TextureSpec | None = None  # replaces the HDRI behind the objects
    distractor_texture: TextureSpec | None = None  # for the "printed" shader
    exposure_ev: float = 0.0

    @property
    def brightness(self) -> float:
        """The linear radiance of a white, upward-facing surface."""
        lamp_brightness = sum(lamp.strength * lamp.direction[2] for lamp in self.lamps)
        return float(sum(self.ambient_rgb) / 3 + lamp_brightness)


@dataclass(frozen=True)
class FrameSpec:
    index: int
    noise_seed: int
    placements: tuple[Placement, ...]
    instances: tuple[Instance, ...]
    camera: Camera
    environment: EnvironmentSpec
    samples: int | None = None  # None selects the quality preset's count
    # The instances for which no collision-free pose was found, by entry key.
    unplaced_counts: dict[str, int] = field(default_factory=dict)
