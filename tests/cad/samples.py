"""Small model files, written by hand or from a few numbers."""

import io
import zipfile
from itertools import product

import numpy as np
import trimesh
from PIL import Image

SQUARE = "v -.1 0 -.1\nv .1 0 -.1\nv .1 0 .1\nv -.1 0 .1\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
# A U of area 7. A fan from its first corner would cover 11.
U_SHAPE = [(0, 0), (3, 0), (3, 3), (2, 3), (2, 1), (1, 1), (1, 3), (0, 3)]
U_POINTS = "".join(f"{x} {y} 0\n" for x, y in U_SHAPE)
_BOX_FACES = ((0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3))


def png(rgb=(20, 160, 60)):
    Image.new("RGB", (4, 4), rgb).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def build_ply(points, faces, vertex_extra="", face_extra="", comment=""):
    def properties(names, kind):
        return "".join(f"property {kind} {name}\n" for name in names.split(",") if name)

    kind = "uchar" if "red" in vertex_extra else "float"
    return (
        f"ply\nformat ascii 1.0\n{comment}element vertex {len(points.splitlines())}\n"
        f"{properties('x,y,z', 'float')}{properties(vertex_extra, kind)}"
        f"element face {len(faces.splitlines())}\nproperty list uchar int vertex_indices\n"
        f"{properties(face_extra, 'uchar')}end_header\n{points}{faces}"
    )


def build_dae(
    points, faces, asset="<up_axis>Z_UP</up_axis>", diffuses=("<color>.2 .6 .4 0</color>",)
):
    """`faces` holds the primitives, with INPUT for their inputs, and m0, m1 for materials."""
    numbers = range(len(diffuses))
    effects = "".join(
        f'<effect id="e{n}"><profile_COMMON><newparam sid="f"><surface type="2D"><init_from>i'
        '</init_from></surface></newparam><newparam sid="s"><sampler2D><source>f</source>'
        f'</sampler2D></newparam><technique sid="c"><lambert><diffuse>{diffuses[n]}</diffuse>'
        "</lambert></technique></profile_COMMON></effect>"
        for n in numbers
    )
    materials = "".join(
        f'<material id="m{n}"><instance_effect url="#e{n}"/></material>' for n in numbers
    )
    bound = "".join(f'<instance_material symbol="m{n}" target="#m{n}"/>' for n in numbers)
    count = len(points.split())
    return f"""<?xml version="1.0"?>
<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1"><asset>{asset}</asset>
<library_images><image id="i"><init_from>wood.png</init_from></image></library_images>
<library_effects>{effects}</library_effects><library_materials>{materials}</library_materials>
<library_geometries><geometry id="g"><mesh><source id="p">
<float_array id="a" count="{count}">{points}</float_array><technique_common>
<accessor source="#a" count="{count // 3}" stride="3">
<param name="X" type="float"/><param name="Y" type="float"/><param name="Z" type="float"/>
</accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#p"/></vertices>
{faces.replace("INPUT", '<input semantic="VERTEX" source="#v" offset="0"/>')}
</mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="w"><node name="plate"><instance_geometry url="#g">
<bind_material><technique_common>{bound}</technique_common></bind_material>
</instance_geometry></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#w"/></scene></COLLADA>"""


def build_polylist(corners, material="m0"):
    return (
        f'<polylist count="1" material="{material}">INPUT<vcount>{len(corners)}</vcount>'
        f"<p>{' '.join(map(str, corners))}</p></polylist>"
    )


def build_3mf(resources, properties, unit="inch"):
    """Two unit cubes, 2 apart in X, as components of one object."""
    box = trimesh.creation.box()
    points = "".join(f'<vertex x="{x}" y="{y}" z="{z}"/>' for x, y, z in box.vertices)
    faces = "".join(
        f'<triangle v1="{a}" v2="{b}" v3="{c}" {properties[n % len(properties)]}/>'
        for n, (a, b, c) in enumerate(box.faces)
    )
    schemas = "http://schemas.microsoft.com/3dmanufacturing"
    package = "http://schemas.openxmlformats.org/package/2006"

    def build_relationship(target, kind):
        return (
            f'<Relationships xmlns="{package}/relationships"><Relationship Target="{target}" '
            f'Id="r" Type="{schemas}/2013/01/{kind}"/></Relationships>'
        )

    files = {
        "[Content_Types].xml": f'<Types xmlns="{package}/content-types"><Default Extension="model" '
        'ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/>'
        '<Default Extension="png" ContentType="image/png"/><Default Extension="rels" '
        'ContentType="application/vnd.openxmlformats-package.relationships+xml"/></Types>',
        "_rels/.rels": build_relationship("/3D/a.model", "3dmodel"),
        "3D/_rels/a.model.rels": build_relationship("/3D/Textures/t.png", "3dtexture"),
        "3D/Textures/t.png": png(),
        "3D/a.model": f'<model unit="{unit}" xmlns="{schemas}/core/2015/02" '
        f'xmlns:m="{schemas}/material/2015/02"><resources>{resources}'
        '<object id="2" name="cube" type="model" pid="1" pindex="0">'
        f"<mesh><vertices>{points}</vertices><triangles>{faces}</triangles></mesh></object>"
        '<object id="3" name="pair" type="model"><components><component objectid="2"/>'
        '<component objectid="2" transform="1 0 0 0 1 0 0 0 1 2 0 0"/></components></object>'
        '</resources><build><item objectid="3"/></build></model>',
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_step(extents, offsets, rgb, inches=False, corner=0):
    """An assembly named rack, of copies of a box named block, numbered as SolidWorks does."""
    lines = []

    def add(text):
        lines.append(f"#{len(lines) + 1}={text};")
        return f"#{len(lines)}"

    def add_vector(kind, xyz):
        return add(f"{kind}('',({','.join(f'{value:.9f}' for value in xyz)}))")

    def frame(origin, normal=None):
        axis = "$" if normal is None else add_vector("DIRECTION", normal)
        return add(f"AXIS2_PLACEMENT_3D('',{add_vector('CARTESIAN_POINT', origin)},{axis},$)")

    unit = add("(LENGTH_UNIT()NAMED_UNIT(*)SI_UNIT(.MILLI.,.METRE.))")
    if inches:
        size = add(f"LENGTH_MEASURE_WITH_UNIT(LENGTH_MEASURE(25.4),{unit})")
        powers = add("DIMENSIONAL_EXPONENTS(1.,0.,0.,0.,0.,0.,0.)")
        unit = add(f"(CONVERSION_BASED_UNIT('INCH',{size})LENGTH_UNIT()NAMED_UNIT({powers}))")
    angle = add("(NAMED_UNIT(*)PLANE_ANGLE_UNIT()SI_UNIT($,.RADIAN.))")
    space = add(
        f"(GEOMETRIC_REPRESENTATION_CONTEXT(3)GLOBAL_UNIT_ASSIGNED_CONTEXT(({unit},{angle}))"
        "REPRESENTATION_CONTEXT('',''))"
    )
    field = add("APPLICATION_CONTEXT('automotive_design')")
    product_context = add(f"PRODUCT_CONTEXT('',{field},'mechanical')")
    definition_context = add(f"PRODUCT_DEFINITION_CONTEXT('part definition',{field},'design')")

    def define(name, shape):
        product_id = add(f"PRODUCT('{name}','{name}','',({product_context}))")
        formation = add(f"PRODUCT_DEFINITION_FORMATION('','',{product_id})")
        definition = add(f"PRODUCT_DEFINITION('design','',{formation},{definition_context})")
        shape_definition = add(f"PRODUCT_DEFINITION_SHAPE('','',{definition})")
        add(f"SHAPE_DEFINITION_REPRESENTATION({shape_definition},{shape})")
        return definition

    corners = np.array(list(product((0, 1), repeat=3))) * extents + corner
    points, faces = [add_vector("CARTESIAN_POINT", point) for point in corners], []
    for face in _BOX_FACES:
        a, b, c, _ = corners[list(face)]
        normal = np.cross(b - a, c - a)
        plane = add(f"PLANE('',{frame(a, normal / np.linalg.norm(normal))})")
        loop = add(f"POLY_LOOP('',({','.join(points[n] for n in face)}))")
        bound = add(f"FACE_OUTER_BOUND('',{loop},.T.)")
        faces.append(add(f"FACE_SURFACE('',({bound}),{plane},.T.)"))
    shell = add(f"CLOSED_SHELL('',({','.join(faces)}))")
    solid, identity = add(f"FACETED_BREP('',{shell})"), frame((0, 0, 0))
    style = add(f"COLOUR_RGB('',{','.join(f'{value / 255:.6f}' for value in rgb)})")
    for wrapper in (
        "FILL_AREA_STYLE_COLOUR('',{})",
        "FILL_AREA_STYLE('',({}))",
        "SURFACE_STYLE_FILL_AREA({})",
        "SURFACE_SIDE_STYLE('',({}))",
        "SURFACE_STYLE_USAGE(.BOTH.,{})",
        "PRESENTATION_STYLE_ASSIGNMENT(({}))",
        f"STYLED_ITEM('',({{}}),{solid})",
        f"MECHANICAL_DESIGN_GEOMETRIC_PRESENTATION_REPRESENTATION('',({{}}),{space})",
    ):
        style = add(wrapper.format(style))
    part = add(f"FACETED_BREP_SHAPE_REPRESENTATION('',({solid},{identity}),{space})")
    placements = [*map(frame, offsets)]
    assembly = add(f"SHAPE_REPRESENTATION('',({','.join(placements)}),{space})")
    block, rack = define("block", part), define("rack", assembly)
    for index, placement in enumerate(placements, 1):
        use = add(f"NEXT_ASSEMBLY_USAGE_OCCURRENCE('NAUO{index}',' ',' ',{rack},{block},$)")
        move = add(f"ITEM_DEFINED_TRANSFORMATION('','',{identity},{placement})")
        relation = add(
            f"(REPRESENTATION_RELATIONSHIP('','',{part},{assembly})REPRESENTATION_RELATIONSHIP_WITH_"
            f"TRANSFORMATION({move})SHAPE_REPRESENTATION_RELATIONSHIP())"
        )
        shape_definition = add(f"PRODUCT_DEFINITION_SHAPE('','',{use})")
        add(f"CONTEXT_DEPENDENT_SHAPE_REPRESENTATION({relation},{shape_definition})")
    head = (
        "ISO-10303-21;\nHEADER;\nFILE_DESCRIPTION((''),'2;1');\n"
        "FILE_NAME('','',(''),(''),'','','');\nFILE_SCHEMA(('AUTOMOTIVE_DESIGN'));\nENDSEC;\nDATA;"
    )
    return "\n".join([head, *lines, "ENDSEC;\nEND-ISO-10303-21;\n"])


def build_iges_rectangle(width, height):
    """One flat B-spline surface, in inches."""
    corners = f"0.,0.,0.,{width},0.,0.,0.,{height},0.,{width},{height},0."
    surface = [
        "128,1,1,1,1,0,0,1,0,0,0.,0.,1.,1.,0.,0.,1.,1.,1.,1.,1.,1.,",
        f"{corners},0.,1.,0.,1.;",
    ]
    entry = ([128, 1, 0, 0, 0, 0, 0, 0, "00000000"], [128, 0, 0, 2, 0, "", "", "", 0])
    sections = {
        "S": [""],
        "G": [
            ",,1Ha,1Ha,1Ha,1Ha,32,38,6,308,15,1Ha,1.,1,4HINCH,1,1.,",
            "15H20200101.000000,1.E-6,9.,,,11,0;",
        ],
        "D": ["".join(f"{field:>8}" for field in fields) for fields in entry],
        "P": [f"{line:64}{1:8}" for line in surface],
        "T": ["S      1G      2D      2P      2"],
    }
    return "".join(
        f"{line:72}{letter}{index:7}\n"
        for letter, lines in sections.items()
        for index, line in enumerate(lines, 1)
    )


def build_assembly_glb(parts):
    """Build a GLB file from (name, parent, mesh or None, matrix) in glTF's own axes."""
    scene = trimesh.Scene()
    for name, parent, mesh, matrix in parts:
        if mesh is None:
            scene.graph.update(name, parent, matrix=matrix)
        else:
            scene.add_geometry(mesh, node_name=name, parent_node_name=parent, transform=matrix)
    return scene.export(file_type="glb")


def apply_colour(mesh, linear_rgb):
    material = trimesh.visual.material.PBRMaterial(baseColorFactor=[*linear_rgb, 1.0])
    mesh.visual = trimesh.visual.TextureVisuals(material=material)
    return mesh
