"""Describes the routes, as an OpenAPI document and as a page."""

from __future__ import annotations

import html
import inspect
import re
from typing import Any

from batchenv import __version__
from batchenv.service.http import binary
from batchenv.service.http.fields import QUERY_FIELDS, REPLY_FIELDS, meaning_of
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
            {
                "name": field,
                "in": "path" if f"{{{field}}}" in route.path else "query",
                "required": f"{{{field}}}" in route.path,
                "schema": {"type": "string"},
                "description": meaning_of(route, field),
            }
            for field in _fields_in_the_address(route)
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
            "properties": {
                field: {"description": meaning_of(route, field), **({"type": kind} if kind else {})}
                for field, kind in kinds.items()
            },
            "required": [field for field, kind in route.body.items() if kind.endswith("!")],
        }
        operation["requestBody"] = {"content": {JSON: {"schema": schema}, binary.MEDIA_TYPE: {}}}
    return operation


def page() -> str:
    """FastAPI's own page would load its scripts from elsewhere."""
    routes = "".join(map(_describe, sorted(ROUTES, key=lambda route: route.path)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<title>batchenv: routes</title><link rel="icon" href="data:,">'
        '<link rel="stylesheet" href="/page.css">'
        '<header><h1>Routes</h1><a href="/openapi.json">openapi.json</a></header>'
        "<p>A POST takes its fields as a JSON object, and a GET takes them in the query.</p>"
        f"{routes}<h1>The fields of replies</h1>{_table(REPLY_FIELDS)}"
    )


def _table(meanings: dict[str, str]) -> str:
    rows = (
        f"<tr><td>{name}</td><td>{html.escape(text)}</td></tr>" for name, text in meanings.items()
    )
    return f"<table>{''.join(rows)}</table>"


def _describe(route: Route) -> str:
    meanings = {field: meaning_of(route, field) for field in _fields_in_the_address(route)}
    for field, kind in route.body.items():
        meanings[field] = "Required. " * kind.endswith("!") + meaning_of(route, field)
    summary = html.escape(inspect.getdoc(route.handle) or "")
    title = f"{route.method} {route.path}"
    return f'<article class="route"><h2>{title}</h2><p>{summary}</p>{_table(meanings)}</article>'


def _fields_in_the_address(route: Route) -> list[str]:
    return [*re.findall(r"{(\w+)}", route.path), *QUERY_FIELDS.get(route.handle.__name__, ())]
