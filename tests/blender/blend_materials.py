"""Run as a script: saves a grid of node materials as a .blend file, and Cycles' own render of it.

The arguments are the output directory, and a JSON object of the tiles' positions and the camera.
"""

import json
import os
import sys
from pathlib import Path

import bpy
import numpy as np
from PIL import Image

directory = Path(sys.argv[1])
layout = json.loads(sys.argv[2])
RED, GREEN, BLACK = (0.8, 0, 0, 1), (0, 0.8, 0, 1), (0, 0, 0, 1)
names = []


def add_node(tree, kind, inputs=None, **properties):
    node = tree.nodes.new(kind if "Node" in kind else f"ShaderNode{kind}")
    for name, value in properties.items():
        setattr(node, name, value)
    for name, value in (inputs or {}).items():
        if isinstance(value, bpy.types.NodeSocket):
            tree.links.new(value, node.inputs[name])
        else:
            node.inputs[name].default_value = value
    return node


def add_plane(name, location, size):
    bpy.ops.mesh.primitive_grid_add(
        x_subdivisions=8, y_subdivisions=8, size=size, location=location, rotation=(np.pi / 2, 0, 0)
    )
    plane = bpy.context.object
    plane.name = name
    plane.data.materials.append(material := bpy.data.materials.new(name))
    material.node_tree.nodes.clear()
    return plane, material.node_tree


def add_tile(build_shader):
    """Add a tile named after `build_shader`, which returns the material's shader node."""
    name = build_shader.__name__.removeprefix("build_")
    plane, tree = add_plane(name, layout["positions"][len(names)], layout["side_m"])
    names.append(name)
    shader = build_shader(tree, plane)
    add_node(tree, "OutputMaterial", {"Surface": shader.outputs[0]}, target="CYCLES")


def add_principled(tree, colour, **inputs):
    return add_node(tree, "BsdfPrincipled", {"Base Color": colour, "Roughness": 1} | inputs)


def add_checker(tree, vector=None, scale=2):
    inputs = {"Color1": RED, "Color2": GREEN, "Scale": scale}
    if vector:  # off the cell boundary at Z = 0
        inputs["Vector"] = add_node(tree, "VectorMath", {0: vector, 1: (0, 0, 0.01)}).outputs[0]
    return add_node(tree, "TexChecker", inputs)


def add_uv_checker(tree):
    return add_checker(tree, add_node(tree, "TexCoord").outputs["UV"])


def add_mask_image(tree):
    pixels = np.array([[(230, 0, 0, 255), (0, 0, 0, 0)], [(0, 0, 0, 0), (0, 230, 0, 255)]], "u1")
    Image.fromarray(pixels.repeat(16, 0).repeat(16, 1)).save(path := directory / "mask.png")
    return add_node(tree, "TexImage", image=bpy.data.images.load(str(path), check_existing=True))


bpy.data.batch_remove(list(bpy.data.objects))


@add_tile
def build_generated_coordinates(tree, plane):
    return add_principled(tree, add_checker(tree, scale=1.99).outputs[0])


@add_tile
def build_object_coordinates(tree, plane):
    coordinates = add_node(tree, "TexCoord").outputs["Object"]
    return add_principled(tree, add_checker(tree, coordinates, 12.5).outputs[0])


@add_tile
def build_other_object_coordinates(tree, plane):
    bpy.context.scene.collection.objects.link(empty := bpy.data.objects.new("empty", None))
    empty.location = np.add(plane.location, (0.04, 0.01, 0))
    coordinates = add_node(tree, "TexCoord", object=empty).outputs["Object"]
    return add_principled(tree, add_checker(tree, coordinates, 12.5).outputs[0])


@add_tile
def build_world_position(tree, plane):
    position = add_node(tree, "NewGeometry").outputs["Position"]
    noise = add_node(tree, "TexNoise", {"Vector": position, "Scale": 20, "Detail": 0})
    return add_principled(tree, noise.outputs["Color"])


@add_tile
def build_ramp_and_curve(tree, plane):
    ramp = add_node(tree, "ValToRGB", {0: add_node(tree, "TexGradient").outputs[1]})
    ramp.color_ramp.elements[0].color = RED
    ramp.color_ramp.elements.new(0.4).color = GREEN
    curves = add_node(tree, "RGBCurve", {"Color": ramp.outputs[0]})
    curves.mapping.curves[0].points.new(0.7, 0.2)
    curves.mapping.update()
    return add_principled(tree, curves.outputs[0])


@add_tile
def build_node_group(tree, plane):
    group = bpy.data.node_groups.new("paint", "ShaderNodeTree")
    group.interface.new_socket("Shader", in_out="OUTPUT", socket_type="NodeSocketShader")
    group.interface.new_socket("Vector", in_out="INPUT", socket_type="NodeSocketVector")
    checker = add_checker(group, add_node(group, "NodeGroupInput").outputs[0])
    add_node(group, "NodeGroupOutput", {0: add_principled(group, checker.outputs[0]).outputs[0]})
    return add_node(tree, "Group", {0: add_node(tree, "TexCoord").outputs["UV"]}, node_tree=group)


@add_tile
def build_mixed_shaders(tree, plane):
    diffuse = add_node(tree, "BsdfDiffuse", {"Color": RED}).outputs[0]
    emission = add_node(tree, "Emission", {"Color": GREEN}).outputs[0]
    return add_node(
        tree, "MixShader", {0: add_uv_checker(tree).outputs[1], 1: diffuse, 2: emission}
    )


@add_tile
def build_second_uv_map(tree, plane):
    layer = plane.data.uv_layers.new(name="second")
    for entry in layer.uv:
        entry.vector.x += 0.5
    uvs = add_node(tree, "UVMap", uv_map="second").outputs[0]
    return add_principled(tree, add_checker(tree, uvs).outputs[0])


@add_tile
def build_named_attribute(tree, plane):
    attribute = plane.data.attributes.new("wear", "FLOAT", "POINT")
    attribute.data.foreach_set("value", [vertex.co.x > 0 for vertex in plane.data.vertices])
    wear = add_node(tree, "Attribute", attribute_name="wear").outputs["Fac"]
    mix = add_node(tree, "Mix", {0: wear, 6: RED, 7: GREEN}, data_type="RGBA")
    return add_principled(tree, mix.outputs[2])


@add_tile
def build_object_colour(tree, plane):
    plane.color = (0.8, 0.4, 0, 1)
    return add_principled(tree, add_node(tree, "ObjectInfo").outputs["Color"])


@add_tile
def build_float_image(tree, plane):
    image = bpy.data.images.new("float", 2, 2, float_buffer=True)
    image.pixels = RED + GREEN + GREEN + RED
    image.file_format = "OPEN_EXR"
    image.save(filepath=str(path := directory / "float.exr"))
    loaded = bpy.data.images.load(str(path))
    texture = add_node(tree, "TexImage", image=loaded, interpolation="Closest")
    return add_principled(tree, texture.outputs[0])


@add_tile
def build_generated_image(tree, plane):
    image = bpy.data.images.new("generated", 8, 8)
    image.generated_color = (0.9, 0.5, 0.1, 1)
    return add_principled(tree, add_node(tree, "TexImage", image=image).outputs[0])


@add_tile
def build_emission(tree, plane):
    return add_node(tree, "Emission", {"Color": GREEN, "Strength": 0.5})


@add_tile
def build_image_alpha(tree, plane):
    colour, alpha = add_mask_image(tree).outputs
    return add_principled(tree, colour, Alpha=alpha)


@add_tile
def build_procedural_alpha(tree, plane):
    return add_principled(tree, RED, Alpha=add_uv_checker(tree).outputs[1])


@add_tile
def build_transparent_shader(tree, plane):
    coordinates = add_node(tree, "TexCoord").outputs["Object"]
    weight = add_checker(tree, coordinates, 12.5).outputs[1]
    clear = add_node(tree, "BsdfTransparent").outputs[0]
    diffuse = add_node(tree, "BsdfDiffuse", {"Color": GREEN}).outputs[0]
    return add_node(tree, "MixShader", {0: weight, 1: diffuse, 2: clear})


@add_tile
def build_coat(tree, plane):
    return add_principled(tree, (0.8, 0.8, 0.8, 1), **{"Coat Weight": 1, "Coat Tint": GREEN})


@add_tile
def build_scripted(tree, plane):
    shader = add_principled(tree, add_uv_checker(tree).outputs[0])
    marker = str(directory / "driver_ran")
    driver = shader.inputs["Metallic"].driver_add("default_value").driver
    driver.expression = f"open({marker!r}, 'w').close() or 0"
    return shader


bpy.context.preferences.filepaths.use_scripts_auto_execute = False
bpy.ops.wm.save_as_mainfile(filepath=str(directory / "tiles.blend"))
bpy.ops.file.make_paths_relative()
bpy.ops.wm.save_mainfile()
(directory / "names.json").write_text(json.dumps(names))

_, wall_tree = add_plane("wall", (0, 0.5, 0), 2.4)
wall_shader = add_node(wall_tree, "Emission", {"Color": (0, 0, 1, 1)})
add_node(wall_tree, "OutputMaterial", {"Surface": wall_shader.outputs[0]})
scene, camera = bpy.context.scene, layout["camera"]
bpy.ops.object.camera_add(location=camera["position"], rotation=(np.pi / 2, 0, 0))
scene.camera = bpy.context.object
scene.render.resolution_x, scene.render.resolution_y = camera["resolution"]
scene.camera.data.lens = camera["intrinsics"]["fx"] * 36 / camera["resolution"][0]
scene.world.node_tree.nodes["Background"].inputs[0].default_value = (1, 1, 1, 1)
scene.render.engine = "CYCLES"
scene.cycles.samples = 16
scene.cycles.use_denoising = False
scene.view_settings.view_transform = "Standard"
for material in bpy.data.materials:  # as the calibrated shader, which adds no white to a colour
    for tree in (material.node_tree, *bpy.data.node_groups):
        for node in tree.nodes:
            if node.type == "BSDF_PRINCIPLED":
                node.inputs["Specular IOR Level"].default_value = 0
scene.render.filepath = str(directory / "reference.png")
bpy.ops.render.render(write_still=True)

bpy.data.batch_remove(list(bpy.data.objects))
_, tree = add_plane("unsupported", (0, 0, 0), 1)
inputs = {
    "Surface": add_principled(tree, RED).outputs[0],
    "Volume": add_node(tree, "VolumeScatter").outputs[0],
}
inputs["Surface"] = add_node(
    tree, "AddShader", {0: inputs["Surface"], 1: add_node(tree, "Holdout").outputs[0]}
).outputs[0]
add_node(tree, "OutputMaterial", inputs)
bpy.ops.wm.save_as_mainfile(filepath=str(directory / "unsupported.blend"))

bpy.data.batch_remove(list(bpy.data.objects))
_, tree = add_plane("sheet", (0, 0, 0), layout["side_m"])
colour, alpha = add_mask_image(tree).outputs
add_node(tree, "OutputMaterial", {"Surface": add_principled(tree, colour, Alpha=alpha).outputs[0]})
bpy.ops.export_scene.fbx(filepath=str(directory / "cutout.fbx"), path_mode="RELATIVE")
tree.nodes.clear()
add_node(tree, "OutputMaterial", {"Surface": add_node(tree, "BsdfGlass", {"IOR": 1.4}).outputs[0]})
bpy.ops.mesh.primitive_cube_add(location=(3, 0, 0))
bpy.context.object.data.materials.append(bpy.data.objects["sheet"].active_material)
bpy.ops.wm.save_as_mainfile(filepath=str(directory / "glass.blend"))
os._exit(0)  # bpy can hang on exit
