"""MkDocs' hooks. They bring in the pages and examples outside docs/, and list the public API."""

from __future__ import annotations

import inspect
import json
import re
from typing import Any

import griffe
from mkdocs.structure.files import File

from scripts import surface

_OUTSIDE = {
    "index.md": "README.md",
    "CHANGELOG.md": "CHANGELOG.md",
    "CONTRIBUTING.md": "CONTRIBUTING.md",
}


def _with_fenced_examples(docstring: str) -> str:
    """Markdown would take a doctest for a quotation."""
    return re.sub(r"^>>> .*(\n.+)*", r"```pycon\n\g<0>\n```", docstring, flags=re.M)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring is not None:
            obj.docstring.value = _with_fenced_examples(obj.docstring.value)


def on_files(files: Any, config: Any) -> Any:
    for name, source in _OUTSIDE.items():
        text = re.sub(r'(\]\(|src=")docs/', r"\1", (surface.ROOT / source).read_text("utf-8"))
        files.append(File.generated(config, name, content=text))
    for path in (surface.ROOT / "examples").glob("*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    markdown = markdown.replace("](../", "](")
    return f"{markdown}\n{_reference()}" if page.file.src_uri == "api.md" else markdown


def _reference() -> str:
    """Ask mkdocstrings for each public name, with only its public members."""
    blocks = []
    places: dict[int, str] = {}
    for title, module, values in surface.public():
        blocks += [f"## {title}", _with_fenced_examples(inspect.getdoc(module) or "")]
        for name, value in values:
            path = f"{title}.{name}"
            if places.setdefault(id(value), path) != path:
                blocks.append(f"`{name}` is the same as `{places[id(value)]}`.")
                continue
            members = [member for member, _ in surface.members_of(value)]
            members += [
                *getattr(value, "__dataclass_fields__", ()),
                *surface.ATTRIBUTES.get(path, ()),
            ]
            options = dict.fromkeys(["members", "inherited_members"], members or False)
            blocks.append(f"::: {path}\n    options: {json.dumps(options)}")
    return "\n\n".join(blocks)
