import math
from dataclasses import replace

import pytest

from ms_pt_compare.reporting.html import write_html
from ms_pt_compare.schema.findings import ErrorMetrics, Finding
from ms_pt_compare.schema.result import LayerRow, Result, TreeLayer
from tierkit.models.source_locations import SourceLocation

MARKUP = '<img src=x onerror="document.title=1">&amp;{{7*7}}</script>'


def error(relative):
    return ErrorMetrics(relative, relative, relative, 1.0)


def chain(names, wrong):
    """The result for a chain of layers, of which one is wrong."""
    result = Result()
    for index, name in enumerate(names):
        status = "fault" if index == wrong else "ok"
        own, carried = (1e-2 if index == wrong else 1e-7), (1e-2 if index >= wrong else 1e-7)
        result.layers.append(
            LayerRow(name, f"pt.{name}", 0, "Dense", (2, 4), status, error(own), error(carried))
        )
        result.ms_tree.append(TreeLayer(name, "Dense", 1, f"pt.{name}", status))
        result.pt_tree.append(TreeLayer(f"pt.{name}", "Linear", 1, name, status))
    name = names[wrong]
    source = SourceLocation("net.py", 12, f"self.{name} = nn.Dense(4, 4)")
    cause = f"{name} has no bias"
    result.findings.append(
        Finding("fault", "setting", name, f"pt.{name}", cause, "has_bias=True", True, ms_source=source)
    )
    return result


@pytest.fixture
def show(open_page, tmp_path):
    def write_and_open(result):
        write_html(result, tmp_path / "report.html")
        return open_page(tmp_path / "report.html")

    return write_and_open


def get_plot_heights(page, line):
    return [float(point.split(",")[1]) for point in page.get_attribute(line, "points").split()]


def test_shows_the_fault_with_its_source_and_fix(show):
    page = show(chain(["a", "b", "c"], wrong=1))
    assert page.inner_text("#verdict") == "Mismatch: 1 fault."
    text = page.inner_text("#findings")
    for expected in (
        "b has no bias",
        "has_bias=True",
        "confirmed by running it",
        "net.py:12",
        "nn.Dense(4, 4)",
    ):
        assert expected in text


def test_layerwise_error_peaks_at_the_fault_and_end_to_end_error_persists(show):
    page = show(chain(["a", "b", "c"], wrong=1))
    low, high, _ = layerwise = get_plot_heights(page, "#layerwise")
    assert high < low  # y grows downwards
    assert layerwise == [low, high, low]
    assert get_plot_heights(page, "#end-to-end") == [low, high, high]


def test_errors_that_are_zero_or_not_finite_stay_on_the_plot(show):
    result = chain(["a", "b", "c"], wrong=1)
    for index, value in enumerate((0.0, math.nan, math.inf)):
        result.layers[index] = replace(result.layers[index], steered=error(value))
    assert get_plot_heights(show(result), "#layerwise") == [240, 0, 0]


def test_trees_stand_side_by_side_and_lead_to_each_other_with_5000_layers(show, tmp_path):
    page = show(chain([f"blocks.{index}" for index in range(5000)], wrong=4321))
    left, right = (page.locator(tree).bounding_box() for tree in ("#ms-tree", "#pt-tree"))
    assert left["y"] == right["y"]
    assert left["x"] + left["width"] <= right["x"]
    page.click("#ms-tree .fault a")
    assert page.inner_text(":target") == "pt.blocks.4321 Linear fault"
    assert (tmp_path / "report.html").stat().st_size < 2e6


def test_users_names_stay_text(show):
    result = chain([MARKUP], wrong=0)
    result.run = {"net": MARKUP}
    page = show(result)
    assert page.locator("img").count() == 0
    for part in ("#findings", "#ms-tree", "#pt-tree", "#run"):
        assert MARKUP in page.inner_text(part)


def test_what_was_not_checked_is_not_shown_as_a_match(show):
    page = show(
        Result(findings=[Finding("note", "kernel", "act", None, "no kernel for GeluExt", unchecked=True)])
    )
    assert page.inner_text("#verdict").startswith("Inconclusive")
    assert "not checked no kernel for GeluExt" in page.inner_text("#findings")
