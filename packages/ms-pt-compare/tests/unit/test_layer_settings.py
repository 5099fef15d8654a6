import pytest

from ms_pt_compare.layers.registry import normalize_settings, parse_kind, propose_replacement
from ms_pt_compare.layers.setting_differences import compare_settings
from ms_pt_compare.schema.trace import Call


def build_call(type_name, **arguments):
    kind, rank = parse_kind(type_name)
    settings = normalize_settings(kind, rank, arguments, (2, 4, 8, 8))
    return Call(1, 0, "layer", type_name=type_name, kind=kind, settings=settings)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("max_pool2d", ("maxpool", 2)), ("Dense", ("linear", 0)), ("Dropout2d", ("channeldropout", 2))],
)
def test_a_kind_ignores_spelling(name, expected):
    assert parse_kind(name) == expected


def test_a_scalar_equals_its_tuple():
    calls = build_call("MaxPool2d", kernel_size=3), build_call("MaxPool2d", kernel_size=(3, 3), stride=3)
    assert compare_settings(*calls) == []


def test_a_rate_differs_only_in_training():
    (difference,) = compare_settings(build_call("Dropout", p=0.9), build_call("Dropout", p=0.1))
    assert (difference.name, difference.is_training_only) == ("p", True)


def test_a_fix_uses_mindspores_argument_name():
    fix = propose_replacement(build_call("LeakyReLU", negative_slope=0.2), build_call("LeakyReLU"))
    assert str(fix) == "alpha=0.01"
