"""What is known beyond the two traces: from the user's pairing file, and from earlier runs."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ms_pt_compare.pairing.call_groups import CallPair
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from ms_pt_compare.schema.trace import Trace
from tierkit.errors import InputError
from tierkit.system.suggestions import format_suggestion

_SECTIONS = ("layers", "weights", "transposed", "unused")
_ROW_SELECTION = re.compile(r"(.+)\[\s*(\d+)\s*:\s*(\d+)\s*\]\s*")


@dataclass(frozen=True)
class PairingConstraints:
    layer_paths: dict[str, str] = field(default_factory=dict)
    weights: dict[str, WeightMapping] = field(default_factory=dict)
    unused_patterns: tuple[str, ...] = ()
    pairs: list[CallPair] = field(default_factory=list)
    """The earlier of two pairs for one group takes precedence."""

    def add_pairs(self, pairs: list[CallPair]) -> PairingConstraints:
        return replace(self, pairs=[*pairs, *self.pairs])

    def translate_path(self, path: str) -> str | None:
        """The reference path that the user gave for this layer, or for one that contains it."""
        prefix = path if self.layer_paths else ""
        while prefix and prefix not in self.layer_paths:
            prefix = prefix.rpartition(".")[0]
        return (self.layer_paths[prefix] + path.removeprefix(prefix)).lstrip(".") if prefix else None


def parse_pairing_file(document: Mapping[str, Any], target: Trace, reference: Trace) -> PairingConstraints:
    sections = {str(key).strip().lower(): value for key, value in document.items()}
    for name, section in sections.items():
        _resolve_name(name, _SECTIONS, "section")
        if not isinstance(section, list | tuple if name == "unused" else Mapping):
            raise InputError(
                f"in the pairing file, {name} must be a {'list of names' if name == 'unused' else 'table'}"
            )
    layer_paths = {
        _resolve_name(key, target.layers, "MindSpore layer"): _resolve_name(
            value, reference.layers, "PyTorch layer"
        )
        for key, value in _flatten_table(sections.get("layers", {}))
    }
    weights = {}
    for section in ("weights", "transposed"):
        for key, value in _flatten_table(sections.get(section, {})):
            weight = target.weights[_resolve_name(key, target.weights, "MindSpore weight")]
            rows = None
            if selection := _ROW_SELECTION.fullmatch(str(value)):
                value, rows = selection[1], (int(selection[2]), int(selection[3]))
            sources = [
                reference.weights[_resolve_name(name, reference.weights, "PyTorch weight")]
                for name in (value if isinstance(value, list | tuple) else [value])
            ]
            source_shapes = [source.shape for source in sources]
            if rows and source_shapes[0]:
                source_shapes = [(len(range(source_shapes[0][0])[slice(*rows)]), *source_shapes[0][1:])]
            if sum(map(math.prod, source_shapes)) != weight.size:
                shapes = ", ".join(map(str, source_shapes))
                raise InputError(
                    f"the pairing file fills {weight.name}, of shape {weight.shape}, from {shapes}"
                )
            weights[weight.name] = WeightMapping(
                tuple(source.name for source in sources), rows, is_transposed=section == "transposed"
            )
    return PairingConstraints(
        layer_paths, weights, tuple(str(name).strip() for name in sections.get("unused", []))
    )


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an unquoted dotted key as nested tables."""
    for key, value in table.items():
        yield from (
            _flatten_table(value, f"{prefix}{key}.")
            if isinstance(value, Mapping)
            else [(prefix + key, value)]
        )


def _resolve_name(name: Any, known_names: Collection[str], description: str) -> str:
    text = str(name).strip()
    matches = (
        [text] if text in known_names else [known for known in known_names if known.lower() == text.lower()]
    )
    if len(matches) != 1:
        raise InputError(
            f"the pairing file names no {description}: {text!r}{format_suggestion(text, known_names)}"
        )
    return matches[0]
