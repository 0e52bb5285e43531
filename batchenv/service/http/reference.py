"""Describes the routes, as an OpenAPI document and as a page."""

from __future__ import annotations

import html
import inspect
import re
from typing import Any

from batchenv import __version__
from batchenv.service.http import binary
from batchenv.service.http.routes import JSON, ROUTES, Route


def openapi() -> dict[str, Any]:
    paths: dict[str, Any] = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "batchenv", "version": __version__},
        "paths": paths,
    }


def _operation(route: Route) -> dict[str, Any]:
    name = route.handle.__name__
    operation: dict[str, Any] = {
        "summary": name.replace("_", " ").title(),
        "description": inspect.getdoc(route.handle),
        # Clients that are generated from the document name their methods after this.
        "operationId": re.sub(r"\W", "_", f"{name}{route.path}_{route.method.lower()}"),
        "parameters": [
            {"name": field, "in": "path", "required": True, "schema": {"type": "string"}}
            for field in re.findall(r"{(\w+)}", route.path)
        ],
        "responses": {
            "200": {"description": "Successful Response", "content": {JSON: {"schema": {}}}},
            "4XX": {"description": "A mistake, which its message names"},
        },
    }
    if route.body:
        kinds = {field: kind.removesuffix("!") for field, kind in route.body.items()}
        schema = {
            "type": "object",
            "properties": {field: {"type": kind} if kind else {} for field, kind in kinds.items()},
            "required": [field for field, kind in route.body.items() if kind.endswith("!")],
        }
        operation["requestBody"] = {"content": {JSON: {"schema": schema}, binary.MEDIA_TYPE: {}}}
    return operation


def page() -> str:
    """FastAPI's own page would load its scripts from elsewhere."""
    table = "".join(_table_row(route) for route in sorted(ROUTES, key=lambda route: route.path))
    return (
        '<!doctype html><title>batchenv: routes</title><link rel="stylesheet" href="page.css">'
        f'<h1>Routes</h1><p><a href="openapi.json">openapi.json</a></p><table>{table}</table>'
    )


def _table_row(route: Route) -> str:
    fields = [field if kind.endswith("!") else f"{field}?" for field, kind in route.body.items()]
    cells = f"{route.method} {route.path}", ", ".join(fields), inspect.getdoc(route.handle) or ""
    return "<tr>" + "".join(f"<td>{html.escape(cell)}</td>" for cell in cells) + "</tr>"
