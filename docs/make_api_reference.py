"""Writes api-reference.md from signatures and docstrings: python docs/make_api_reference.py"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = Path(__file__).with_name("api-reference.md")
INTRODUCTION = """# Python API reference

Each command is a function of the `synth` package. It raises `synth.SynthError` for any problem that
the caller can fix. The `augment` package applies recipes to single images.

<!-- Generated from the source by make_api_reference.py. -->
"""
_MAX_SIGNATURE_LENGTH = 100


def parse_module(name: str) -> ast.Module:
    path = ROOT.joinpath(*name.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    )


def iter_exports(package: str) -> Iterator[ast.FunctionDef | ast.ClassDef]:
    """Yield the definition of each name that `package` imports from its own modules."""
    for node in ast.walk(parse_module(package)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{package}."):
            names = {alias.name for alias in node.names}
            definitions = parse_module(node.module).body
            yield from (item for item in definitions if getattr(item, "name", None) in names)


def format_signature(name: str, function: ast.FunctionDef) -> str:
    arguments = (
        ast.unparse(function.args).removeprefix("self").removeprefix("cls").removeprefix(", ")
    )
    arguments = re.sub(r"(: [^=]+)=", r"\1 = ", arguments)
    returns = "" if function.name == "__init__" else f" -> {ast.unparse(function.returns)}"
    signature = f"{name}({arguments}){returns}"
    if len(signature) > _MAX_SIGNATURE_LENGTH:
        lines, depth = [""], 0
        for character in arguments:
            depth += (character in "([") - (character in ")]")
            lines[-1] += character
            if character == "," and not depth:
                lines.append("")
        parameters = "".join(f"    {line.strip()}\n" for line in lines)
        signature = f"{name}(\n{parameters}){returns}"
    return f"```python\n{signature}\n```"


def format_docstring(node: ast.FunctionDef | ast.ClassDef) -> str:
    """Return the docstring as Markdown, with sections such as `Args:` as preformatted text."""
    paragraphs = (ast.get_docstring(node) or "").split("\n\n")
    return "\n\n".join(f"```\n{text}\n```" if ":\n    " in text else text for text in paragraphs)


def iter_blocks(name: str, node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    yield f"## {name}"
    if isinstance(node, ast.FunctionDef):
        yield from (format_signature(name, node), format_docstring(node))
        return
    yield format_docstring(node)
    fields = [ast.unparse(item) for item in node.body if isinstance(item, ast.AnnAssign)]
    if fields := [field for field in fields if not field.startswith("_")]:
        yield "```python\n" + "\n".join(fields) + "\n```"
    for method in node.body:
        if not isinstance(method, ast.FunctionDef):
            continue
        if any("property" in ast.unparse(decorator) for decorator in method.decorator_list):
            signature = f"```python\n{node.name}.{method.name}: {ast.unparse(method.returns)}\n```"
        else:
            is_constructor = method.name == "__init__"
            signature = format_signature(
                name if is_constructor else f"{node.name}.{method.name}", method
            )
        if method.name in ("__init__", "__call__") or not method.name.startswith("_"):
            yield from (signature, format_docstring(method))


def build_reference() -> str:
    blocks = [
        block
        for package in ("synth", "augment")
        for node in sorted(iter_exports(package), key=lambda node: node.name.lower())
        for block in iter_blocks(f"{package}.{node.name}", node)
    ]
    return INTRODUCTION + "\n" + "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build_reference(), encoding="utf-8", newline="\n")
