"""report.html. The template draws the plot itself, because importing matplotlib outlasts a small check."""

import math
from dataclasses import dataclass
from pathlib import Path

from ms_pt_compare.schema.findings import ErrorMetrics
from ms_pt_compare.schema.result import LayerRow, Result
from ms_pt_compare.schema.text import describe_patch, group_findings, shorten_path
from tierkit.reporting.pages import render_page
from tierkit.system.files import write_text

_WIDTH, _HEIGHT = 1100, 240
_MIN_EXPONENT, _MAX_EXPONENT = -9, 1  # relative errors are clamped to these powers of ten
_MAX_TICK_COUNT = 10


@dataclass(frozen=True)
class _Plot:
    """In SVG coordinates."""

    layerwise: list[tuple[float, float]]
    end_to_end: list[tuple[float, float]]
    faults: list[tuple[float, float, LayerRow]]
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    width: int = _WIDTH
    height: int = _HEIGHT


def write_html(result: Result, path: Path) -> None:
    trees = {"ms": result.ms_tree, "pt": result.pt_tree}
    page = render_page(
        "ms_pt_compare",
        "report.html",
        result=result,
        patch_summary=result.patch and describe_patch(result.patch),
        groups=group_findings(result.findings),
        plot=_build_plot(result.layers),
        indices={
            side: {layer.path: index for index, layer in enumerate(tree)} for side, tree in trees.items()
        },
        shorten_path=shorten_path,
    )
    write_text(path, page)


def _build_plot(rows: list[LayerRow]) -> _Plot:
    points = [(round(_WIDTH * (index + 0.5) / len(rows), 1), row) for index, row in enumerate(rows)]
    stride = math.ceil(len(rows) / _MAX_TICK_COUNT) or 1
    return _Plot(
        layerwise=[(x, _plot_error(row.steered)) for x, row in points if row.steered],
        end_to_end=[(x, _plot_error(row.free)) for x, row in points if row.free],
        faults=[(x, _plot_error(row.steered), row) for x, row in points if row.status == "fault"],
        x_ticks=[(points[index][0], index + 1) for index in range(0, len(rows), stride)],
        y_ticks=[
            (_plot_exponent(exponent), f"1e{exponent}")
            for exponent in range(_MIN_EXPONENT + 1, _MAX_EXPONENT, 2)
        ],
    )


def _plot_error(error: ErrorMetrics | None) -> float:
    if error is None or not math.isfinite(error.relative):  # another shape, or NaN
        return _plot_exponent(_MAX_EXPONENT)
    return _plot_exponent(min(math.log10(max(error.relative, 10.0**_MIN_EXPONENT)), _MAX_EXPONENT))


def _plot_exponent(exponent: float) -> float:
    return round(_HEIGHT * (_MAX_EXPONENT - exponent) / (_MAX_EXPONENT - _MIN_EXPONENT), 1)
