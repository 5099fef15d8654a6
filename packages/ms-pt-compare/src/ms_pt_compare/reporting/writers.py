"""The files of a comparison: report.json, layers.csv and report.html."""

import csv
import importlib
import io
from pathlib import Path
from typing import Any

from ms_pt_compare.schema.result import REPORT_SCHEMA, LayerRow, Result
from tierkit.system.files import write_json, write_text

COLUMNS = (
    "ms_layer",
    "pt_layer",
    "call",
    "type",
    "shape",
    "status",
    "max_abs",
    "relative",
    "cosine",
    "free_relative",
)


def preload_report_modules() -> None:
    """Import the template engine while the workers start."""
    importlib.import_module(f"{__package__}.html")


def write_reports(result: Result, directory: Path) -> None:
    from ms_pt_compare.reporting.html import write_html

    write_json(directory / "report.json", result.to_dict(), schema=REPORT_SCHEMA)
    table = io.StringIO()
    csv.writer(table).writerows([COLUMNS, *(map(_escape_formula, list_cells(row)) for row in result.layers)])
    write_text(directory / "layers.csv", table.getvalue())
    write_html(result, directory / "report.html")


def list_cells(row: LayerRow) -> list[Any]:
    errors = (row.steered.max_abs, row.steered.relative, row.steered.cosine) if row.steered else (None,) * 3
    shape = "x".join(map(str, row.shape))
    return [
        row.ms_layer,
        row.pt_layer,
        row.call,
        row.type,
        shape,
        row.status,
        *errors,
        row.free and row.free.relative,
    ]


def _escape_formula(cell: Any) -> Any:
    """A spreadsheet would evaluate a name that begins like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
