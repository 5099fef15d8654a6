"""Known differences between the function that a wrong statement calls and the one that the reference ran."""

import re

from ms_pt_compare.layers.operator_differences import OPERATOR_DIFFERENCES
from ms_pt_compare.layers.registry import parse_kind
from ms_pt_compare.schema.trace import Layer
from tierkit.models.source_locations import SourceLocation


def describe_operator_differences(operations: list[str], layer: Layer, source: SourceLocation | None) -> str:
    """Clauses to append to a cause. `operations` are the reference's steps whose results the target lacks."""
    words = set(re.findall(r"\w+", source.code.partition("#")[0] if source else ""))
    # A primitive that the layer keeps as an attribute is called under the attribute's name.
    words |= {operator["type"] for operator in layer.operators.values()}
    return "".join(
        f"; {item.description}"
        for name, item in OPERATOR_DIFFERENCES.items()
        if {name, parse_kind(name)[0]}.intersection(operations)
        if not item.target_names or words.intersection(item.target_names)
    )
