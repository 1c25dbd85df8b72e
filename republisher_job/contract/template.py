"""The output template: JSON in which "$request" and "$contact", with optional .paths, stand for the input.

It is apart from the decision because the settings, which the decision reads, check a template with it.
"""

from collections.abc import Callable

import msgspec
from msgspec import Raw

from republisher_job.contract.rawjson import Fields, Malformed, compact, encode, fields, items, spelling

Render = Callable[[Fields], Raw]  # from {"request": ..., "contact": ...}


def compile_template(text: str) -> Render:
    template = compact(text.encode())
    fields(template, "the template")
    return _compile(Raw(template))


def _compile(raw: Raw) -> Render:
    text = bytes(raw)
    if text.startswith(b"{"):
        members = {key: _compile(value) for key, value in fields(raw, "the template").items()}
        return lambda scope: _render_object(members, scope)
    if text.startswith(b"["):
        elements = [_compile(value) for value in items(raw, "the template")]
        return lambda scope: Raw(encode([element(scope) for element in elements]))
    if text.startswith(b'"$$'):
        return lambda _: Raw(b'"' + text[2:])
    if text.startswith(b'"$'):
        reference = msgspec.json.decode(text, type=str)
        if reference.split(".")[0] not in ("$request", "$contact"):
            raise Malformed(f"{reference} must start with $request or $contact; write $$ for a dollar sign")
        return lambda scope: _look_up(reference, scope)
    return lambda _: raw


def _render_object(members: dict[str, Render], scope: Fields) -> Raw:
    built: Fields = {}
    for key, member in members.items():
        built |= fields(member(scope), f"the template's {key}") if key[:3] == "..." else {key: member(scope)}
    return Raw(encode(built))


def _look_up(reference: str, scope: Fields) -> Raw:
    root, *path = reference[1:].split(".")
    value = scope[root]
    for name in path:
        parent = fields(value, f"a parent of the template's {reference}")
        if (key := spelling(parent, name)) is None:
            raise Malformed(f"the template's {reference} is missing")
        value = parent[key]
    return value
