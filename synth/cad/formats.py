"""The registry of model formats, and the checks that a file passes before it is imported.

To add a format, write a module in `synth.blender.importers` and add a record to `MODEL_FORMATS`.
Here and in the importers, an error message continues a sentence that starts with the file's path.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal
from zipfile import BadZipFile, ZipFile

from synth.cad.dependencies import (
    Dependencies,
    find_by_pattern,
    find_gltf_dependencies,
    find_obj_dependencies,
    find_ply_dependencies,
)
from synth.core.assembly import validate_model_size
from synth.utils.errors import SynthError

MAX_FILE_BYTES = 2 * 2**30
_PROBE_BYTES = 8000
UNSUPPORTED_FORMAT_MESSAGES = {
    suffix: f"is {application} file, which synth cannot read. {hint}"
    for suffixes, application, hint in (
        (".sldprt .sldasm", "a SolidWorks", "Export it there: File > Save As > STEP AP214."),
        (".ipt .iam", "an Inventor", "Export it there: File > Export > CAD Format > STEP."),
        (".skp", "a SketchUp", "Export it there: File > Export > 3D Model > COLLADA (.dae)."),
        (".f3d .f3z", "a Fusion", "Export it there: File > Export > STEP."),
        (".catpart .catproduct", "a CATIA", "Export it there: File > Save As > stp."),
        (".prt .asm", "a Creo, NX or Solid Edge", "Export it there as STEP."),
        (".par .psm", "a Solid Edge", "Export it there: File > Save As > STEP."),
        (".3dm", "a Rhino", "Export it there: File > Save As > STEP."),
        (".fcstd", "a FreeCAD", "Export it there: select the part, then File > Export > STEP."),
        (".dwg .dxf", "an AutoCAD", "Export its solids there, with the command STLOUT."),
        (".max .ma .mb .c4d", "a 3ds Max, Maya or Cinema 4D", "Export it there as FBX."),
        (".x_t .x_b .sat .jt", "a Parasolid, ACIS or JT", "Export it as STEP from a CAD program."),
        (".scad", "an OpenSCAD", "Export it: openscad -o part.stl part.scad"),
        (".xacro", "a xacro", "Export it: xacro robot.xacro -o robot.urdf"),
    )
    for suffix in suffixes.split()
}


@dataclass(frozen=True)
class FileProbe:
    """The first and the last `_PROBE_BYTES` of a file."""

    head: bytes  # without a UTF-8 byte order mark
    tail: bytes
    size_bytes: int

    @staticmethod
    def from_path(path: Path) -> FileProbe:
        size_bytes = path.stat().st_size
        with path.open("rb") as file:
            head = file.read(_PROBE_BYTES).removeprefix(b"\xef\xbb\xbf")
            file.seek(max(size_bytes - _PROBE_BYTES, 0))
            return FileProbe(head, file.read(), size_bytes)

    @property
    def is_binary(self) -> bool:
        return b"\0" in self.head


@dataclass(frozen=True)
class Signature:
    """Identifies a file's format from its content."""

    name: str  # as an error message shows it
    test: bytes | Callable[[FileProbe], bool]  # bytes are a regex that must match at offset 0
    suffixes: tuple[str, ...] = ()  # the usual one first; by default, those of its format
    priority: int = 0  # a match overrides those of a lower priority
    is_archive: bool = False  # a misnamed file then needs unpacking, not renaming

    def matches(self, probe: FileProbe) -> bool:
        if isinstance(self.test, bytes):
            return re.match(self.test, probe.head, re.DOTALL) is not None
        return self.test(probe)


@dataclass(frozen=True)
class ModelFormat:
    """Everything that depends on a model file's format. Only the first two fields are required."""

    suffixes: tuple[str, ...]
    importer: str | None  # a module of `synth.blender.importers`; None for URDF, which has no mesh
    signatures: tuple[Signature, ...] = ()
    # The encodings that are accepted if no signature matches. With no `signatures`, all are.
    unsigned_encodings: tuple[Literal["text", "binary", "utf-16"], ...] = ()
    is_complete: Callable[[FileProbe], bool] | None = None  # False for a truncated file
    count_triangles: Callable[[FileProbe], int] | None = None  # from the header
    find_dependencies: Callable[[Path, bytes], Dependencies] | None = None  # from the content
    # If given, the importer lists the dependencies, recursively for those with these suffixes.
    layer_suffixes: tuple[str, ...] = ()
    colour_space: Literal["linear", "srgb"] = "linear"  # Blender's own exports are always linear
    needs_isolation: bool = False  # importing it changes the settings of Blender's scene
    # The assumptions for a file that declares no up axis or no unit.
    default_up: Literal["y", "z"] = "z"
    infers_up_from_exporter: bool = True
    may_use_inches: bool = False
    # What ROS assumes for a URDF's mesh, whatever the file declares.
    ros_units: str | None = None
    ros_up: str | None = None


def _ends_with(marker: bytes, probe: FileProbe) -> bool:
    return re.search(marker, probe.tail[-400:], re.IGNORECASE) is not None


def _compute_binary_stl_size(probe: FileProbe) -> int:
    return 84 + 50 * int.from_bytes(probe.head[80:84], "little")


def _is_binary_stl(probe: FileProbe) -> bool:
    return probe.is_binary and probe.size_bytes == _compute_binary_stl_size(probe)


def _is_complete_stl(probe: FileProbe) -> bool:
    if probe.is_binary:
        return probe.size_bytes >= _compute_binary_stl_size(probe)
    return _ends_with(rb"end ?solid", probe)


def _count_stl_triangles(probe: FileProbe) -> int:
    is_valid = probe.is_binary and _is_complete_stl(probe)
    return int.from_bytes(probe.head[80:84], "little") if is_valid else 0


def _count_header_faces(probe: FileProbe) -> int:
    """Return the face count in a PLY or OFF header, or 0 if there is none."""
    match = re.search(rb"element face (\d+)|OFF\s*\d+\s+(\d+)", probe.head)
    return int(match[1] or match[2]) if match else 0


def _is_complete_obj(probe: FileProbe) -> bool:
    """Detect truncation within the last statement. OBJ has no end marker."""
    keyword, *fields = probe.tail.rsplit(b"\n", 1)[-1].split() or [b""]
    is_inconsistent = len({field.rstrip(b"/").count(b"/") for field in fields}) > 1
    return not (keyword in (b"v", b"vn", b"f") and (len(fields) < 3 or is_inconsistent))


def _is_complete_ply(probe: FileProbe) -> bool:
    """Compare the file's size with a lower bound, for triangles and the shortest numbers."""
    is_binary = b"format binary" in probe.head
    min_size = element_count = 0
    for line in probe.head.partition(b"end_header")[0].splitlines():
        if element := re.match(rb"element \w+ (\d+)", line):
            element_count = int(element[1])
        elif line.startswith(b"property"):
            sizes = [
                4 if is_binary and re.fullmatch(rb"(u?int|float)(32)?", type_name) else 1
                for type_name in line.split()[1:-1] or [b""]
            ]
            min_size += element_count * (1 + 3 * sizes[-1] if b" vertex_ind" in line else sizes[0])
    return probe.size_bytes >= min_size


def _is_complete_gltf(probe: FileProbe) -> bool:
    declared_size = int.from_bytes(probe.head[8:12], "little")
    return not probe.head.startswith(b"glTF") or probe.size_bytes >= max(declared_size, 20)


def _is_complete_fbx(probe: FileProbe) -> bool:
    return probe.is_binary or re.search(rb"\n}\s*(?>;[^\n]*\s*)*$", probe.tail) is not None


def _is_complete_collada(probe: FileProbe) -> bool:
    return probe.is_binary or b"COLLADA>" in probe.tail


def _is_complete_zip(probe: FileProbe) -> bool:
    return b"PK\5\6" in probe.tail


def _validate_zip_size(path: Path, content: bytes) -> Dependencies:
    """Check the uncompressed size of a ZIP package, which has no external dependencies."""
    try:
        with ZipFile(path) as package:
            size_bytes = sum(member.file_size for member in package.infolist())
    except BadZipFile:
        raise SynthError("is a corrupt ZIP archive. Export it again.") from None
    if size_bytes > MAX_FILE_BYTES:
        raise SynthError(
            f"unpacks to {size_bytes:,} bytes, over the limit of 2 GB. "
            "Export it with a coarser mesh."
        )
    return Dependencies()


_ZIP_SIGNATURE = Signature("a ZIP archive", rb"PK\x03\x04", is_archive=True)

# If a part was exported in several formats, `synth init` prefers the first.
MODEL_FORMATS = (
    ModelFormat(
        (".step", ".stp"),
        "step",
        (Signature("STEP", rb"\s*(?>/\*.*?\*/\s*)*ISO-10303-21"),),
        is_complete=partial(_ends_with, b"end-iso-10303"),
    ),
    ModelFormat(
        (".iges", ".igs"),
        "step",
        (Signature("IGES", rb"[^\n]{72}S[ 0]{6}1\s", (".igs", ".iges")),),
        unsigned_encodings=("text",),
    ),
    ModelFormat(
        (".stl",),
        "stl",
        (
            Signature("STL", _is_binary_stl, priority=1),  # its header may imitate any format
            Signature("STL", rb"(?i:\s*solid[^\r\n]*\s+(facet|endsolid))"),
        ),
        unsigned_encodings=("binary",),
        is_complete=_is_complete_stl,
        count_triangles=_count_stl_triangles,
        infers_up_from_exporter=False,
        may_use_inches=True,
    ),
    ModelFormat(
        (".obj",),
        "obj",
        (Signature("OBJ", rb"(?m).*?^[ \t]*v[ \t]+[-+.\d]", priority=-1),),
        unsigned_encodings=("text",),
        is_complete=_is_complete_obj,
        find_dependencies=find_obj_dependencies,
        colour_space="srgb",
        default_up="y",
        ros_units="m",
    ),
    ModelFormat(
        (".ply",),
        "ply",
        (Signature("PLY", rb"ply\s"),),
        is_complete=_is_complete_ply,
        count_triangles=_count_header_faces,
        find_dependencies=find_ply_dependencies,
        infers_up_from_exporter=False,
    ),
    ModelFormat(
        (".off",),
        "off",
        (Signature("OFF", rb"(\s*#[^\n]*\n)*\s*(ST)?C?N?OFF[\s\d]"),),
        count_triangles=_count_header_faces,
        infers_up_from_exporter=False,
    ),
    ModelFormat(
        (".3mf",),
        "threemf",
        (_ZIP_SIGNATURE,),
        is_complete=_is_complete_zip,
        find_dependencies=_validate_zip_size,
    ),
    ModelFormat(
        (".gltf", ".glb"),
        "gltf",
        (Signature("GLB", b"glTF", (".glb", ".gltf")), Signature("glTF", rb'\s*\{\s*"')),
        is_complete=_is_complete_gltf,
        find_dependencies=find_gltf_dependencies,
    ),
    ModelFormat(
        (".fbx",),
        "fbx",
        (Signature("FBX", rb"Kaydara FBX|\s*(?>;[^\n]*\s*)*FBXHeaderExtension"),),
        unsigned_encodings=("text",),
        is_complete=_is_complete_fbx,
        find_dependencies=partial(
            find_by_pattern, rb'(?s)(?:RelativeFilename|FileName)(?::\s*"|S....)([^"\0-\x1f]+\.\w+)'
        ),
        colour_space="srgb",
    ),
    ModelFormat(
        (".dae",),
        "dae",
        (Signature("COLLADA", rb"\s*<.*<COLLADA|<COLLADA"),),
        unsigned_encodings=("text", "binary", "utf-16"),
        is_complete=_is_complete_collada,
        find_dependencies=partial(find_by_pattern, rb"<init_from>\s*(?:<ref>)?([^<]+\.\w+)\s*<"),
        colour_space="srgb",
        ros_up="z",
    ),
    ModelFormat(
        (".usd", ".usda", ".usdc"),
        "usd",
        (
            Signature("USD", b"#usda", (".usda", ".usd")),
            Signature("USD", b"PXR-USDC", (".usdc", ".usd")),
        ),
        layer_suffixes=(".usd", ".usda", ".usdc"),
        needs_isolation=True,
    ),
    ModelFormat(
        (".usdz",),
        "usd",
        (_ZIP_SIGNATURE,),
        is_complete=_is_complete_zip,
        find_dependencies=_validate_zip_size,
        needs_isolation=True,
    ),
    ModelFormat(
        (".blend",),
        "blend",
        (
            Signature(
                "a compressed or Blender file",
                rb"BLENDER[-_\d]|\x28\xb5\x2f\xfd|\x1f\x8b",
                is_archive=True,
            ),
        ),
        layer_suffixes=(".blend",),
        needs_isolation=True,
    ),
    ModelFormat((".urdf",), None),
)
FORMATS_BY_SUFFIX = {suffix: record for record in MODEL_FORMATS for suffix in record.suffixes}


def get_model_format(path: Path) -> ModelFormat:
    """Return the format of `path`'s suffix. Raise `SynthError` if it is not supported."""
    suffix = path.suffix.lower()
    if suffix in FORMATS_BY_SUFFIX:
        return FORMATS_BY_SUFFIX[suffix]
    default = "is in a format that synth cannot read. Export it as STEP, glTF, OBJ or STL."
    raise SynthError(f"{path} {UNSUPPORTED_FORMAT_MESSAGES.get(suffix, default)}")


def _validate_signature(suffix: str, probe: FileProbe) -> None:
    model_format = FORMATS_BY_SUFFIX[suffix]
    if probe.head.startswith(b"version https://git-lfs"):
        raise SynthError("is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
    if re.match(rb"\s*<(!doctype )?html", probe.head, re.IGNORECASE):
        raise SynthError("is a web page, not a model. Download the file itself.")
    if not model_format.signatures:
        return
    encodings = model_format.unsigned_encodings
    if probe.head.startswith((b"\xff\xfe", b"\xfe\xff")) and "utf-16" not in encodings:
        raise SynthError("is UTF-16 text; expected UTF-8. Save it as UTF-8.")
    matches = [
        (signature, signature.suffixes or record.suffixes)
        for record in MODEL_FORMATS
        for signature in record.signatures
        if signature.matches(probe)
    ]
    if not matches:
        if ("binary" if probe.is_binary else "text") not in encodings:
            raise SynthError(f"is not a {suffix} file: it has no valid signature. Export it again.")
        return
    best, suffixes = max(matches, key=lambda match: match[0].priority)
    if not any(suffix in valid for other, valid in matches if other.priority == best.priority):
        hint = "Unpack it" if best.is_archive else f"Rename it to end in {suffixes[0]}"
        raise SynthError(f"is named {suffix}, but is {best.name}. {hint}, or export it again.")


def validate_model_file(path: Path, probe: FileProbe) -> None:
    """Raise `SynthError` if the file is misnamed, truncated or declares too many triangles."""
    suffix = path.suffix.lower()
    model_format = FORMATS_BY_SUFFIX[suffix]
    _validate_signature(suffix, probe)
    if model_format.count_triangles:
        validate_model_size(model_format.count_triangles(probe))
    if model_format.is_complete and not model_format.is_complete(probe):
        raise SynthError(f"is truncated, or is not a {suffix} file. Copy or export it again.")
