"""Square tiles that face the camera in a grid, so that one render shows many materials."""

import base64
import json
from io import BytesIO

import numpy as np
from PIL import Image

from synth.cad.conversion import ModelFileIndex, run_conversions
from synth.cad.library import ModelLoader
from tests.support import read_images, render_scene

COLUMN_COUNT, ROW_COUNT = 8, 6
TILE_PX = 32
PITCH_M, SIDE_M, DISTANCE_M = 0.2, 0.16, 10
WALL = (0, 0, 255)
RED, GREEN, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (255, 255, 255), (0, 0, 0)
CORNER_UVS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], np.float32)  # V is up
# In the XZ plane, facing -Y.
CORNERS = np.insert((CORNER_UVS - 0.5) * SIDE_M, 1, 0, axis=1)
_PITCH_PX = round(TILE_PX * PITCH_M / SIDE_M)
_SIZE_PX = [COLUMN_COUNT * _PITCH_PX, ROW_COUNT * _PITCH_PX]
_FOCAL_PX = TILE_PX / SIDE_M * DISTANCE_M
CAMERA = {
    "resolution": _SIZE_PX,
    "intrinsics": {
        "fx": _FOCAL_PX,
        "fy": _FOCAL_PX,
        "cx": (_SIZE_PX[0] - 1) / 2,
        "cy": (_SIZE_PX[1] - 1) / 2,
    },
    "position": [0, -DISTANCE_M, 0],
    "look_at": [0, 0, 0],
}


def get_tile_position(index):
    row, column = divmod(index, COLUMN_COUNT)
    return [(column - (COLUMN_COUNT - 1) / 2) * PITCH_M, 0, ((ROW_COUNT - 1) / 2 - row) * PITCH_M]


def crop_tile(image, index):
    row, column = divmod(index, COLUMN_COUNT)
    margin = (_PITCH_PX - TILE_PX) // 2
    top, left = row * _PITCH_PX + margin, column * _PITCH_PX + margin
    return image[top : top + TILE_PX, left : left + TILE_PX, :3].astype(float)


def measure_quadrants(tile):
    """Return the median RGB of the top left, top right, bottom left and bottom right."""
    blocks = tile.reshape(2, TILE_PX // 2, 2, TILE_PX // 2, 3)[:, 5:-5, :, 5:-5]
    return np.median(blocks, axis=(1, 3)).reshape(4, 3)


def encode_png(pixels, scale=8):
    pixels = np.array(pixels, np.uint8).repeat(scale, axis=0).repeat(scale, axis=1)
    Image.fromarray(pixels).save(buffer := BytesIO(), "PNG")
    return buffer.getvalue()


def load_mesh(path):
    loader = ModelLoader.from_path(path, ModelFileIndex())
    run_conversions(loader.list_import_tasks())
    [component] = loader.build_model({}, {}).components
    return component.mesh


def render_models(directory, entries, **settings):
    """Render objects in front of a wall that emits `WALL`, and return the image."""
    wall = {"pbrMetallicRoughness": {"baseColorFactor": [0, 0, 0, 1]}, "emissiveFactor": [0, 0, 1]}
    write_gltf(directory / "wall.gltf", wall, scale=15)
    objects = [*entries, {"model": "wall.gltf", "position": [0, 0.5, 0]}]
    objects[0] = objects[0] | {"class": "tile"}
    settings = {"camera": CAMERA, "samples": 16} | settings
    return read_images(render_scene(directory, objects, **settings))[0]


def render_tiles(directory, entries, **settings):
    """Render each scene entry of the dict `entries` in its own cell, and return the crops."""
    placed_entries = [
        entry | {"position": get_tile_position(index)}
        for index, entry in enumerate(entries.values())
    ]
    image = render_models(directory, placed_entries, **settings)
    return {name: crop_tile(image, index) for index, name in enumerate(entries)}


def write_gltf(path, material, textures=(), sampler=None, attributes=None, scale=1):
    """Write one tile. `textures` holds PNG files or URIs, and `attributes` arrays of 4 rows."""
    arrays = {
        "POSITION": CORNERS[:, [0, 2, 1]] * scale,
        "TEXCOORD_0": CORNER_UVS * [1, -1] + [0, 1],
    } | (attributes or {})
    contents = [np.asarray(values, "<f4").tobytes() for values in arrays.values()]
    contents.append(np.array([0, 1, 2, 0, 2, 3], "<u4").tobytes())
    accessors = [
        {"componentType": 5126, "count": 4, "type": f"VEC{np.shape(values)[1]}"}
        for values in arrays.values()
    ]
    accessors.append({"componentType": 5125, "count": 6, "type": "SCALAR"})
    primitive = {"attributes": {name: index for index, name in enumerate(arrays)}}

    def encode_uri(content):
        if isinstance(content, str):
            return content
        return "data:application/octet-stream;base64," + base64.b64encode(content).decode()

    document = {
        "asset": {"version": "2.0"},
        "nodes": [{"mesh": 0, "name": "tile"}],
        "meshes": [{"primitives": [primitive | {"indices": len(arrays), "material": 0}]}],
        "materials": [material],
        "accessors": [entry | {"bufferView": index} for index, entry in enumerate(accessors)],
        "bufferViews": [
            {"buffer": index, "byteLength": len(content)} for index, content in enumerate(contents)
        ],
        "buffers": [{"uri": encode_uri(item), "byteLength": len(item)} for item in contents],
        "images": [{"uri": encode_uri(content)} for content in textures],
        "textures": [{"source": index, "sampler": 0} for index in range(len(textures))],
        "samplers": [sampler or {}],
    }
    path.write_text(json.dumps(document))
    return path.name
