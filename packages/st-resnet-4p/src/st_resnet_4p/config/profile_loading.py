"""Profile files and flags, merged over the default profile."""

import json
from collections.abc import Iterator, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from st_resnet_4p.config.profile import JOBS, Profile, Section
from tierkit.errors import InputError
from tierkit.system.files import StrPath, read_toml
from tierkit.system.suggestions import format_suggestion

PROFILES = ("digits", "smoke", "imagenet")
IMAGENET_VARIABLE = "ST_RESNET_4P_IMAGENET"


def _list_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if field.description:
            yield prefix + name, field
        else:
            yield from _list_fields(field.annotation, f"{prefix}{name}.")


_FIELDS = dict(_list_fields(Profile))


def gather_values(profile: StrPath = "digits", changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Every value by its dotted name: the default, then the named profile or file, then `changes`."""
    values, name = _read_builtin_profile("digits"), str(profile).strip().lower()
    if name in PROFILES:
        values = _merge_values(values, _read_builtin_profile(name), name)
    else:
        values = _merge_file(values, Path(profile).expanduser())
    return _merge_values(values, _flatten_table(changes or {}), "the settings given")


def to_profile(values: Mapping[str, Any]) -> Profile:
    document: dict[str, Any] = {}
    for dotted_name, value in values.items():
        *sections, name = dotted_name.split(".")
        table = document
        for section in sections:
            table = table.setdefault(section, {})
        table[name] = value
    return Profile.model_validate(document)


def to_toml(values: Mapping[str, Any]) -> str:
    """A profile file that gives the same values."""
    profile, lines, current_section = to_profile(values), [], ""
    for dotted_name in sorted(_FIELDS, key=lambda name: ".gates." in name):
        section, _, name = dotted_name.rpartition(".")
        if section != current_section:
            lines += ["", f"[{section}]"]
        current_section, value = section, attrgetter(dotted_name)(profile)
        if section.endswith(".gates"):
            value = "{} {}".format(*value) if value else "off"
        lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")
    return "\n".join(lines[1:])


def _merge_file(values: Mapping[str, Any], path: Path) -> dict[str, Any]:
    if not path.exists() and not path.suffix:
        raise InputError(
            f"{str(path)!r} is neither a file nor one of the profiles {', '.join(PROFILES)}"
            + format_suggestion(str(path), PROFILES)
        )
    if not (overrides := _flatten_table(read_toml(path))):
        raise InputError(f"{path} sets no value")
    base = str(overrides.pop("base", "digits")).strip().lower()
    if base not in PROFILES:
        raise InputError(f"{path}: base must be {' or '.join(PROFILES)}, but is {base!r}")
    merged = _merge_values(_merge_values(values, _read_builtin_profile(base), base), overrides, str(path))
    for name in ("data.path", "net.path"):
        value = overrides.get(name, "").strip()
        if value and not value.startswith(("~", "$")) and (name == "data.path" or ".py" in value):
            merged[name] = str(path.absolute().parent / value)
    return merged


def _read_builtin_profile(name: str) -> dict[str, Any]:
    return _flatten_table(read_toml(Path(__file__).parent.with_name("profiles") / f"{name}.toml"))


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key.strip().lower().replace("-", "_")
        items = _flatten_table(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if duplicates := items.keys() & values.keys():
            raise InputError(f"{min(duplicates)} is set twice")
        values |= items
    return values


def _merge_values(values: Mapping[str, Any], overrides: Mapping[str, Any], origin: str) -> dict[str, Any]:
    for name in (name for name in overrides if name not in _FIELDS):
        full_names = [known for known in _FIELDS if known.endswith(f".{name}")]
        hint = f"; write {' or '.join(full_names)}" if full_names else format_suggestion(name, _FIELDS)
        raise InputError(f"{origin}: unknown setting {name!r}{hint}")
    # Steps replace the epochs of an earlier profile, which would otherwise take precedence.
    cleared_epochs = {f"{job}.epochs": 0 for job in JOBS if f"{job}.steps" in overrides}
    merged = {**values, **cleared_epochs, **overrides}
    try:
        to_profile(merged)
    except ValidationError as error:
        name = ".".join(part for part in error.errors()[0]["loc"] if isinstance(part, str))
        expected = _FIELDS[name].description
        raise InputError(f"{origin}: {name} must be {expected}, but is {merged[name]!r}") from None
    return merged
