import math

import pytest

from tierkit.errors import InputError
from tierkit.gates import Metric, against_baseline, against_limit, assert_passed, read_metrics, write_metrics


@pytest.mark.parametrize("value", [None, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("comparison", ["<", "<=", ">", ">="])
def test_a_missing_or_nan_value_fails(value, comparison):
    assert not against_limit(Metric("m", value), comparison, 1).passed
    assert not against_baseline(Metric("m", value), {"m": Metric("m", 1)}).passed
    assert not against_baseline(Metric("m", 1), {"m": Metric("m", value)}).passed


def test_limits():
    assert [against_limit(Metric("m", 1), sign, 1).passed for sign in ("<", "<=", ">", ">=")] == [
        False,
        True,
    ] * 2
    assert str(against_limit(Metric("cost", 31.5, "ms"), "<", 26)) == "cost: 31.5 ms, needs < 26 ms: FAILED"


@pytest.mark.parametrize(
    ("better", "value", "samples", "passed"),
    [
        ("higher", 91, (), True),
        ("higher", 85, (), False),
        ("higher", 500, (), True),
        (None, 109, (), True),
        (None, 115, (), False),
        (None, 85, (), False),
        ("lower", 1, (), True),
        ("lower", 109, (), True),
        ("lower", 115, (), False),
        ("lower", 115, (110, 115, 120), True),  # within the noise
        ("lower", 115, (114.9, 115, 115.1), False),
        ("lower", 200, (1, 200, 9000), False),  # no amount of noise excuses that
    ],
)
def test_a_baseline_allows_for_noise(better, value, samples, passed):
    assert against_baseline(Metric("m", value, "", better, samples), {"m": Metric("m", 100)}).passed is passed


def test_a_baseline_without_the_metric_or_in_another_unit_fails():
    result = against_baseline(Metric("step_time", 1), {"step time": Metric("step time", 1)})
    assert not result.passed
    assert "did you mean 'step time'" in result.rule
    assert not against_baseline(Metric("m", 1, "s"), {"m": Metric("m", 1, "ms")}).passed


def test_no_gate_is_not_a_pass():
    with pytest.raises(AssertionError, match="no gate"):
        assert_passed([])


def test_a_metrics_file_reads_back_as_people_save_it(tmp_path):
    path, metric = tmp_path / "baseline.json", Metric("loss", 0.5, "nats", "lower", (0.4, 0.6))
    write_metrics(path, [metric, Metric("gone", math.nan)])
    text = path.read_text().replace('"name": "loss"', '"Name": " loss "').replace("lower", "Lower")
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_metrics(path) == {"loss": metric, "gone": Metric("gone", None)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"schema": 1, "metrics": [', "not valid JSON"),
        (b'{"metrics": []}', "schema"),
        (b'{"schema": 2, "metrics": []}', "reads up to 1"),
        (b'{"schema": 1, "metrics": [{"name": "a", "value": "1,5"}]}', "metric 1 needs"),
        (
            b'{"schema": 1, "metrics": [{"name": "a", "value": 1}, {"name": "a", "value": 2}]}',
            "two different",
        ),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_metrics_file_names_its_cause(tmp_path, content, message):
    (tmp_path / "baseline.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_metrics(tmp_path / "baseline.json")
