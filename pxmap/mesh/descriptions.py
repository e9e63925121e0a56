"""Reading a mesh's description, which `Mesh.to_dict` made or a person typed."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from pxmap.errors import UsageError
from pxmap.mesh.options import Axis, Config, is_integer

FORMAT = 1

_MOST_AXES, _MOST_VALUES, _MOST_LEVELS = 64, 1_000_000, 8
_AXIS_KEYS = tuple(field.name for field in dataclasses.fields(Axis))
_CONFIG_KEYS = tuple(field.name for field in dataclasses.fields(Config))
_MESH_KEYS = ("format", "axes", "device", "config")
_EXAMPLE = (
    'Write it as {"dp": 2, "tp": 2}, or with options as '
    '{"dp": {"size": 2, "shares": [1, 3]}, "device": "cpu", "config": {"timeout": 60}}.'
)


def _refusal(problem: str) -> UsageError:
    return UsageError(f"not a description of a mesh: {problem}. {_EXAMPLE}")


def keywords(description: Any) -> dict[str, Any]:
    """The arguments of `Mesh`."""
    _check_limits(description)
    if not isinstance(description, Mapping):
        raise _refusal(f"it is a {type(description).__name__}, not a dict")
    version = description.get("format", FORMAT)
    if not is_integer(version) or version < FORMAT:
        raise _refusal(f'"format" is {version!r:.80}, not the number {FORMAT}')
    if version > FORMAT:
        raise UsageError(
            f"this mesh has format {version}, but this pxmap reads format {FORMAT}. Upgrade pxmap."
        )
    axes: dict[str, Axis] = {}
    for name, value in _named_axes(description):
        if not isinstance(name, str) or name in ("", "self", "device", "config"):
            raise _refusal(f"{name!r:.80} cannot be the name of an axis")
        if name in axes:
            raise _refusal(f"the axis {name!r:.80} is named twice")
        if len(axes) == _MOST_AXES:
            raise _refusal(f"it has more than the limit of {_MOST_AXES} axes")
        axes[name] = _axis(name, value)
    if not axes:
        raise _refusal("it has no axis")
    config = description.get("config")
    if isinstance(config, Mapping):
        _check_keys(config, _CONFIG_KEYS, '"config"')
        config = Config(**config)
    elif not isinstance(config, Config | None):
        raise _refusal(f'"config" is {config!r:.80}, not a dict')
    return {"device": description.get("device"), "config": config, **axes}


def _check_limits(description: Any) -> None:
    """Level by level, so that neither depth nor a list that holds itself can exhaust anything."""
    level, count = [description], 0
    for _ in range(_MOST_LEVELS + 1):
        if any(type(x) is int and x.bit_length() > 63 for x in level):
            raise _refusal("it holds an integer of more than 64 bits")
        count += sum(len(x) for x in level if isinstance(x, Mapping | Sequence))
        if count > _MOST_VALUES:
            raise _refusal(f"it holds more than the limit of {_MOST_VALUES:,} values and letters")
        containers = [x for x in level if isinstance(x, Mapping | list | tuple)]
        if not containers:
            return
        level = [y for x in containers for y in (x.values() if isinstance(x, Mapping) else x)]
    raise _refusal(f"it is nested deeper than the limit of {_MOST_LEVELS} levels")


def _check_keys(found: Mapping[Any, Any], known: Sequence[str], where: str) -> None:
    for key in found:
        if key not in known:
            raise _refusal(
                f"{where} has the unknown key {key!r:.80}; its keys are {', '.join(known)}"
            )


def _named_axes(description: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    if "axes" not in description:
        for key in description:  # {"dp": 2, "timeout": 60} would pass for a mesh of 120 ranks
            if key in _CONFIG_KEYS or key in _AXIS_KEYS:
                home = '"config"' if key in _CONFIG_KEYS else "an axis"
                raise _refusal(f"the key {key!r} belongs inside {home}")
        return [(key, x) for key, x in description.items() if key not in _MESH_KEYS]
    _check_keys(description, _MESH_KEYS, 'one with "axes"')
    axes = description["axes"]
    if isinstance(axes, Mapping):
        return list(axes.items())
    if not isinstance(axes, list | tuple):
        raise _refusal(f'"axes" is {axes!r:.80}, not a dict or a list')
    for entry in axes:
        if not isinstance(entry, Mapping) or "name" not in entry:
            raise _refusal(f'the entry {entry!r:.80} of "axes" has no "name"')
    return [(x["name"], {key: x[key] for key in x if key != "name"}) for x in axes]


def _axis(name: str, value: Any) -> Axis:
    if isinstance(value, Axis):
        return value
    options = dict(value) if isinstance(value, Mapping) else {"size": value}
    _check_keys(options, _AXIS_KEYS, f'the axis "{name:.80}"')
    size, devices = options.pop("size", None), options.pop("devices", None)
    if devices and not isinstance(devices, list | tuple):
        raise _refusal(f'"devices" of the axis "{name:.80}" is {devices!r:.80}, not a list')
    if devices and size not in (None, len(devices)):
        raise _refusal(
            f'the axis "{name:.80}" has "size" {size!r:.80} but {len(devices)} "devices"'
        )
    try:
        return Axis(devices or size, **options)
    except UsageError as error:
        raise UsageError(f'mesh axis "{name:.80}": {error}') from None
