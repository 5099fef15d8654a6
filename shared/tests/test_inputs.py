import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tierkit.errors import InputError
from tierkit.models.inputs import InputSpec, generate_inputs, load_inputs, parse_inputs


@pytest.mark.parametrize(
    "text",
    [
        "[[1,3,8]]",
        "[1,3,8]",
        "1,3,8",
        "(1, 3, 8)",
        "((1,3,8),)",
        " 1 3 8 ",
        "1x3x8",
        "'[1,3,8]'",
        "1\uff0c3\uff0c8",
        (1, 3, 8),
    ],
)
def test_shapes_as_people_type_them(text):
    assert parse_inputs(text) == [InputSpec((1, 3, 8), "float32")]


@given(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=1, max_size=3))
def test_any_list_of_shapes_reads_back(shapes):
    assert [list(spec.shape) for spec in parse_inputs(str(shapes))] == shapes


@pytest.mark.parametrize("text", ["[2,8],[4]", "[2,8] [4]", "2,8;4"])
@pytest.mark.parametrize("types", ["Long, FP16", "['int64','half']", [np.int64, "torch.float16"]])
def test_several_inputs(text, types):
    assert parse_inputs(text, types) == [InputSpec((2, 8), "int64"), InputSpec((4,), "float16")]


@pytest.mark.parametrize(
    ("shapes", "types", "message"),
    [
        *(
            (text, None, "cannot read the input shapes")
            for text in ("", "[1,", "[0,3]", "[-1,3]", "[1.5]", "[1,[2]]", "N,3")
        ),
        ("[1]", "flaot32", "did you mean 'float32'"),
        ("[[1],[1],[1]]", "int32,int32", "2 input types were given for 3"),
        ("[99999,99999,99999]", None, "too large"),
    ],
)
def test_bad_shapes_and_types(shapes, types, message):
    with pytest.raises(InputError, match=message):
        parse_inputs(shapes, types)


def test_random_inputs_are_seeded_and_within_their_range():
    specs = parse_inputs("[[200],[200],[200],[]]", "int64,bool,uint8,float16")
    ids, mask, _, scalar = first = generate_inputs(specs, seed=1, int_limit=5)
    assert (set(ids), set(mask), scalar.shape, scalar.dtype) == (set(range(5)), {False, True}, (), np.float16)
    assert all(map(np.array_equal, first, generate_inputs(specs, seed=1, int_limit=5)))
    assert not np.array_equal(ids, generate_inputs(specs, seed=2, int_limit=5)[0])


def test_files_keep_their_order(tmp_path):
    np.savez(tmp_path / "a.npz", z=np.array([1]), a=np.array([2]))
    np.save(tmp_path / "b.npy", np.array([3], ">i4"))
    arrays = load_inputs([tmp_path / "a.npz", tmp_path / "b.npy"])
    assert [(array[0], array.dtype.isnative) for array in arrays] == [(1, True), (2, True), (3, True)]


def test_pickles_and_damaged_files_are_refused(tmp_path):
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    np.save(tmp_path / "words.npy", np.array(["a"]))
    (tmp_path / "cut.npz").write_bytes(b"PK\x03\x04")
    for name in ("pickle.npy", "words.npy", "cut.npz", "absent.npy"):
        with pytest.raises(InputError, match=name):
            load_inputs([tmp_path / name])
