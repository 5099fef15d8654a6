import numpy as np
import pytest
from plain_traces import add_weight, build_chain

from ms_pt_compare.pairing.constraints import PairingConstraints, parse_pairing_file
from ms_pt_compare.pairing.plan import build_plan
from ms_pt_compare.pairing.unpaired_weights import find_unpaired_weights
from ms_pt_compare.pairing.weight_mapping import WeightMapping
from tierkit.errors import InputError

SQUARE, WIDE = (8, 8), (16, 8)


def plan_comparison(target, reference, document=None):
    constraints = parse_pairing_file(document, target, reference) if document else PairingConstraints()
    return build_plan(target, reference, constraints)


def test_renamed_layers_pair_by_order_and_shape():
    target = build_chain(("a", "linear", SQUARE), ("act", "relu"), ("b", "linear", WIDE))
    reference = build_chain(("fc1", "linear", SQUARE), ("relu", "relu"), ("fc2", "linear", WIDE))
    assert plan_comparison(target, reference).reference_paths == {
        "": "",
        "a": "fc1",
        "act": "relu",
        "b": "fc2",
    }


def test_names_take_precedence_over_order():
    target = build_chain(("key", "linear", SQUARE), ("query", "linear", SQUARE))
    reference = build_chain(("query", "linear", SQUARE), ("key", "linear", SQUARE))
    assert plan_comparison(target, reference).reference_paths == {"": "", "key": "key", "query": "query"}


def test_a_missing_layer_leaves_only_its_weight_unpaired():
    layers = ("a", "linear", SQUARE), ("b", "linear", WIDE), ("c", "linear", (4, 16))
    unpaired = find_unpaired_weights(plan_comparison(build_chain(*layers[::2]), build_chain(*layers)))
    assert (unpaired.target, [weight.name for weight in unpaired.reference]) == ([], ["b.weight"])


def test_a_direct_weight_maps_by_its_transposed_shape():
    target = add_weight(build_chain(("act", "relu")), "kernel", (3, 5))
    reference = add_weight(build_chain(("act", "relu")), "projection", (5, 3))
    mappings = plan_comparison(target, reference).weight_map.by_name
    assert mappings == {"kernel": WeightMapping(("projection",), is_transposed=True)}


def test_a_mapping_concatenates_then_slices():
    arrays = [np.zeros((2, 3)), np.ones((2, 3))]
    assert WeightMapping(("q", "k"), rows=(1, 3)).convert_arrays(arrays).tolist() == [[0] * 3, [1] * 3]


def test_the_pairing_file_takes_precedence_over_names():
    target, reference = (build_chain(("a", "linear", SQUARE), ("b", "linear", SQUARE)) for _ in range(2))
    plan = plan_comparison(target, reference, {"layers": {"a": "b", "b": "a"}})
    assert plan.weight_map.by_name["a.weight"].sources == ("b.weight",)


def test_the_pairing_file_rejects_a_weight_of_another_size():
    target, reference = build_chain(("a", "linear", SQUARE)), build_chain(("a", "linear", WIDE))
    with pytest.raises(InputError, match=r"of shape \(8, 8\), from \(16, 8\)"):
        plan_comparison(target, reference, {"weights": {"a.weight": "a.weight"}})
