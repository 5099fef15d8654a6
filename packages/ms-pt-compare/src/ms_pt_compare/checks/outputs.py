"""What the model returns, apart from the values of its tensors."""

import re
from collections.abc import Iterator

from ms_pt_compare.diagnosis.candidates import build_root_finding
from ms_pt_compare.execution.run_config import ComparisonState
from ms_pt_compare.pairing.output_matching import lacks_only_cache, match_outputs
from ms_pt_compare.schema.findings import Finding
from ms_pt_compare.schema.trace import ROOT_KEY, TensorLocation


def check_outputs(state: ComparisonState) -> Iterator[Finding]:
    plan, location = state.plan, TensorLocation(ROOT_KEY, "output")
    target, reference = plan.target.root, plan.reference.root
    if location in state.result.causes_by_location and location not in state.result.comparisons:
        return  # it has raised
    if lacks_only_cache(target.output_paths, reference.output_paths):
        cause = 'it returns no cache, so PyTorch\'s was not compared; try --call-args "use_cache=True"'
        yield build_root_finding(plan, "outputs", cause).to_note()
    elif len(target.outputs) != len(reference.outputs):
        cause = f"it returns {len(target.outputs)} tensors, and PyTorch's net {len(reference.outputs)}"
        yield build_root_finding(plan, "outputs", cause)
        return
    for reference_index, index in match_outputs(target.output_paths, reference.output_paths).items():
        dtype, expected = target.outputs[index].dtype, reference.outputs[reference_index]
        if not _can_replace(dtype, expected.dtype):
            cause = f"the dtype of output{expected.tree_path} is {dtype} here and {expected.dtype} in PyTorch"
            yield build_root_finding(plan, "outputs", cause)
    actual_texts, expected_texts = target.text_outputs or {}, reference.text_outputs
    if expected_texts is not None and list(actual_texts.values()) != list(expected_texts.values()):
        path = next(
            key for key in expected_texts | actual_texts if actual_texts.get(key) != expected_texts.get(key)
        )
        cause = f"output{path} is {actual_texts.get(path)!r} here and {expected_texts.get(path)!r} in PyTorch"
        yield build_root_finding(plan, "outputs", cause)


def _can_replace(actual: str, expected: str) -> bool:
    """MindSpore's indices are int32 where PyTorch's are int64, and a wider float loses nothing."""
    (category, width), (expected_category, expected_width) = map(_parse_dtype, (actual, expected))
    return category == expected_category and (category == "int" or width >= min(expected_width, 32))


def _parse_dtype(dtype: str) -> tuple[str, int]:
    return re.sub(r"^(u|b(?=float))|\d.*", "", dtype), int(re.sub(r"\D", "", dtype) or 0)
