"""The palette of the cell: opaque PBR factors, no textures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Material:
    name: str
    linear_rgb: tuple[float, float, float]
    roughness: float
    metallic: float = 0.0


ALUMINIUM = Material("aluminium", (0.60, 0.61, 0.63), 0.45, 0.75)
STEEL = Material("steel", (0.55, 0.55, 0.54), 0.28, 1.0)
BLACK_OXIDE = Material("black_oxide", (0.05, 0.05, 0.055), 0.4, 0.8)
BRASS = Material("brass", (0.78, 0.56, 0.20), 0.32, 1.0)
BLACK_PLASTIC = Material("black_plastic", (0.015, 0.015, 0.017), 0.55)
CREAM_PAINT = Material("cream_paint", (0.72, 0.70, 0.62), 0.4)
SLATE_PAINT = Material("slate_paint", (0.07, 0.09, 0.11), 0.42)
DUCT_GREY = Material("duct_grey", (0.30, 0.32, 0.31), 0.6)
GREEN = Material("green", (0.02, 0.20, 0.08), 0.65)
YELLOW = Material("yellow", (0.85, 0.60, 0.02), 0.45)
ORANGE = Material("orange", (0.85, 0.22, 0.02), 0.45)
RED = Material("red", (0.55, 0.015, 0.015), 0.35)
HOSE_BLUE = Material("hose_blue", (0.04, 0.36, 0.62), 0.3)
PALLET_TOP = Material("pallet_top", (0.022, 0.026, 0.028), 0.9)
SEAT_TAN = Material("seat_tan", (0.62, 0.44, 0.19), 0.6)
WHITE = Material("white", (0.88, 0.88, 0.86), 0.7)
