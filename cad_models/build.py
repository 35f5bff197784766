"""Writes every model to `cad_models/scara_cell`. Run as `python -m cad_models.build`."""

from pathlib import Path

from cad_models import arm, pallet
from cad_models.cell import make_cell
from cad_models.export import encode_glb, encode_stl
from cad_models.urdf import ROBOT_NAME, encode_urdf

MODEL_DIR = Path(__file__).parent / "scara_cell"


def build_files() -> dict[str, bytes]:
    """Return the contents of each file, by its path relative to `MODEL_DIR`."""
    links = arm.make_links()
    return {
        "cell.glb": encode_glb(make_cell()),
        f"{ROBOT_NAME}.urdf": encode_urdf(links),
        **{f"{ROBOT_NAME}/{name}.glb": encode_glb(parts) for name, parts in links.items()},
        "pallet.glb": encode_glb(pallet.make_pallet()),
        "seat.glb": encode_glb(pallet.make_seat()),
        "cube.stl": encode_stl(pallet.make_cube()),
        **{f"digit_{value}.glb": encode_glb(pallet.make_digit(value)) for value in range(1, 5)},
    }


def main() -> None:
    for name, contents in build_files().items():
        path = MODEL_DIR / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
        print(f"{name}: {len(contents):,} bytes")


if __name__ == "__main__":
    main()
