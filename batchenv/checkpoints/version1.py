"""Reads the parts of a state that version 1 of the format stored in another way.

That version names a layer's settings in a line of text, made of their ``repr``s. It has no record
of shared objects, and of a function only its name.
"""

from __future__ import annotations

import re
import types
from collections.abc import Mapping, Sequence
from typing import Any

from batchenv.checkpoints.attributes import Attributes, untrusted
from batchenv.checkpoints.contents import contents_of, fill, recipe_of
from batchenv.checkpoints.reader import Reader
from batchenv.core.saved import Restore, StateError
from batchenv.system.plain_pickle import NotPlainError


def arguments_as_text(arguments: Mapping[str, Any]) -> str:
    each = [f"{key}={arguments[key]!r}" for key in sorted(arguments) if key != "render_mode"]
    return ", ".join(each)


def kind_as_text(kind: str, settings: Mapping[str, Any]) -> str:
    """Return what version 1 would have stored for a layer of ours."""
    if kind.startswith("the accelerated "):
        arguments = arguments_as_text(settings["arguments"])
        return f"{kind}({arguments}), of {settings['max_episode_steps']} steps"
    if kind == "FrameStack":
        return f"FrameStack({settings['size']}, {settings['padding']!r})"
    if "shapes" in settings:
        return f"{kind} of {settings['shapes']}"
    if kind == "procgen" or "agents" in settings:
        return f"{kind}({arguments_as_text({k: v for k, v in settings.items() if k != 'agents'})})"
    return kind


def expect_same_text(saved: str, own: str) -> None:
    if _normalized(saved) != _normalized(own):
        raise StateError(
            f"the state was saved from {saved}, but the env is {own}; make the env as it was made "
            "when the state was saved"
        )


def _normalized(text: str) -> str:
    """Remove what depends on the process or on the version of NumPy."""
    text = re.sub(r" at 0x\w+", "", text)
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
    text = re.sub(r"np\.(True|False)_", r"\1", text)
    return re.sub(r"\{([^{}]*)\}", lambda found: repr(sorted(found[1].split(", "))), text)


def expect_same_numbers(saved: Sequence[str], wrappers: Sequence[Any]) -> None:
    """Compare the numbers with which Gymnasium's wrappers were made, where both sides have them."""
    remaining = iter(wrappers)
    for text in map(_normalized, saved):
        name, _, listed = text.removesuffix(")").partition("(")
        wrapper = next((x for x in remaining if type(x).__name__ == name), None)
        own = getattr(wrapper, "_saved_kwargs", {})
        for key, _, value in (each.partition("=") for each in listed.split(", ")):
            if key in own and _normalized(repr(own[key])) != value:
                raise StateError(
                    f"the state was saved with {text}, but the env has {key}={own[key]!r}"
                )


def plan_attributes(
    attributes: Attributes,
    data: bytes,
    values: Sequence[dict[str, Any]],
    live: Sequence[Any],
    trusted: bool,
    spaces: Sequence[Any] = (),
) -> Restore:
    """Plan to restore the generators of ``spaces``, and the attributes of the owners."""
    inventory = attributes.inventory
    own_owners = inventory.owners[: len(values)]
    owners = [*spaces, *own_owners]
    try:
        saved = next(Reader(inventory, [*owners, *live], trusted).read(data, has_code=False))
    except NotPlainError as error:
        raise untrusted(f"the state of {type(owners[-1]).__name__}", error) from None
    if len(saved) != len(owners):
        raise StateError(f"the saved {type(owners[-1]).__name__} had different wrappers or spaces")
    generators = [own["_np_random"] for own, _ in saved[: len(spaces)]]
    saved = saved[len(spaces) :]
    fills, kept = [], []
    for owner, (own, code), now, names in zip(
        own_owners, saved, values, inventory.names, strict=False
    ):
        own.update(_methods_to_set(owner, code, owners))
        for name in own.keys() & now.keys():
            is_shared = id(now[name]) in inventory.shared_ids and now[name] is not own[name]
            if is_shared and _can_take(now[name], own[name], inventory.in_place):
                fills.append((now[name], contents_of(own.pop(name))))
        # An empty attribute may be where a window goes, which only the saved env had opened.
        empty = [k for k, x in now.items() if x is None or (type(x) in (list, dict) and not x)]
        kept.append([*names, *code, *empty])
    restore_owners = attributes.plan_assignments([own for own, _ in saved], values, kept)

    def restore() -> None:
        for space, generator in zip(spaces, generators, strict=True):
            space._np_random = generator
        for target, contents in fills:
            fill(target, contents)
        restore_owners()

    return restore


def _can_take(target: Any, value: Any, in_place: Mapping[str, Any]) -> bool:
    is_writable = getattr(getattr(target, "flags", None), "writeable", True)
    is_in_place = any(target is each for each in in_place.values())
    return is_writable and is_in_place and recipe_of(target) == recipe_of(value)


def _methods_to_set(owner: Any, code: Mapping[str, Any], owners: Sequence[Any]) -> dict[str, Any]:
    changed = {}
    for name, address in code.items():
        if hasattr(owner, name) and _address_of(getattr(owner, name), owners) == address:
            continue
        index, function = address
        method = None if index is None else getattr(owners[index], function, None)
        if not isinstance(method, types.MethodType):
            raise StateError(f"the saved {type(owner).__name__} had {function} as its {name}")
        changed[name] = method
    return changed


def _address_of(code: Any, owners: Sequence[Any]) -> tuple[int | None, str]:
    for index, owner in enumerate(owners):
        if getattr(code, "__self__", None) is owner:
            return index, code.__name__
    named = getattr(code, "func", code)
    return None, getattr(named, "__qualname__", type(named).__name__)
