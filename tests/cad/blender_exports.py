"""Run as a script: saves a red base, two textured pegs and a hidden cube in the given directory."""

import os
import sys
from pathlib import Path

import bpy
from PIL import Image

directory = Path(sys.argv[1])
bpy.data.batch_remove(list(bpy.data.objects))
(directory / "textures").mkdir()
Image.new("RGB", (4, 4), (20, 160, 60)).save(directory / "textures/green.png")


def add_cube(name, location, scale):
    bpy.ops.mesh.primitive_cube_add(size=1, location=location)
    obj, material = bpy.context.object, bpy.data.materials.new(name)
    obj.name, obj.scale = name, scale
    obj.data.materials.append(material)
    return obj, material.node_tree


base, tree = add_cube("base", (0, 0, 0.05), (0.4, 0.2, 0.1))
tree.nodes["Principled BSDF"].inputs[0].default_value = (0.5776, 0.0212, 0.0212, 1)  # c82828
peg, tree = add_cube("peg", (0.1, 0, 0.2), (0.02, 0.02, 0.2))
texture = tree.nodes.new("ShaderNodeTexImage")
texture.image = bpy.data.images.load(str(directory / "textures/green.png"))
tree.links.new(texture.outputs[0], tree.nodes["Principled BSDF"].inputs[0])
mapping, uvs = tree.nodes.new("ShaderNodeMapping"), tree.nodes.new("ShaderNodeUVMap")
for name, value in {"Location": (0.1, 0.2, 0), "Rotation": (0, 0, 0.4), "Scale": (2, 3, 1)}.items():
    mapping.inputs[name].default_value = value
tree.links.new(uvs.outputs[0], mapping.inputs[0])
tree.links.new(mapping.outputs[0], texture.inputs[0])
bpy.context.scene.collection.objects.link(duplicate := peg.copy())
duplicate.location.x = -0.1

bpy.ops.export_scene.fbx(filepath=str(directory / "a.fbx"), path_mode="RELATIVE")
bpy.ops.export_scene.gltf(filepath=str(directory / "a.glb"))
bpy.ops.export_scene.gltf(filepath=str(directory / "a.gltf"), export_format="GLTF_SEPARATE")
bpy.ops.wm.obj_export(filepath=str(directory / "a.obj"), forward_axis="Y", up_axis="Z")
bpy.ops.wm.usd_export(filepath=str(directory / "a.usdz"))
bpy.ops.wm.usd_export(filepath=str(directory / "a.usda"))

add_cube("cutter", (9, 9, 9), (1, 1, 1))[0].hide_render = True
marker_code = f"open({str(directory / 'ran')!r}, 'w').close()"
script = bpy.data.texts.new("on_load.py")
script.write(marker_code)
script.use_module = True
bpy.context.preferences.filepaths.use_scripts_auto_execute = False
base.driver_add("rotation_euler", 2).driver.expression = f"{marker_code} or 1"
bpy.ops.wm.save_as_mainfile(filepath=str(directory / "a.blend"))
bpy.ops.file.make_paths_relative()
bpy.ops.wm.save_mainfile()
os._exit(0)  # bpy can hang at exit
