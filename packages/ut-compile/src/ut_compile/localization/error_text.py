"""Reduction of MindSpore's error text to a reason, a line of the user's and a hint. No framework is
needed."""

import re
import traceback
from collections.abc import Iterator

from tierkit.models.source_locations import SourceLocation, get_location, is_user_file

_MAX_REASON_LENGTH = 400
_SEPARATOR_PATTERN = r"-{20,}\n"
_LOCATION_PATTERN = r"In file (.+?\.py|\S+?):(\d+)"
_SYNTAX_HINTS = {
    "Try": "test the condition with `if`, or catch the error outside the net",
    "Yield": "build and return a list instead of using a generator",
    "YieldFrom": "build and return a list instead of using a generator",
    "NamedExpr": "assign on a line of its own instead of using `:=`",
    "Import": "move the import to the top of the file",
    "ImportFrom": "move the import to the top of the file",
    "Delete": "remove the `del`: the compiler frees tensors itself",
    "Set": "use a tuple instead of a set",
    "SetComp": "use a list comprehension instead of a set",
    "Match": "use `if` and `elif` instead of `match`",
    "Nonlocal": "pass the value in and return the new one, instead of using `nonlocal`",
    "ClassDef": "define the class outside `construct`",
}
_HINTS = {
    r"Unsupported (statement|expression)": "graph mode compiles a subset of Python; do without this",
    r"Type Join Failed|Cannot join": (
        "the branches of an `if`, or the rounds of a loop, that depend on a tensor must give the same types "
        "and structure; cast them alike, or use ops.where"
    ),
    r"Shape Join Failed": "give each branch, or each round of the loop, the same shape",
    r"is not defined in|referenced before assignment|defined in the '(for|while)'": (
        "give the variable a value before the `if` or the loop: graph mode compiles every path"
    ),
    r"The name '\w+' is not defined": "graph mode compiles branches that PyNative mode never ran",
    r"set_data": "update a Parameter with ops.assign(parameter, value)",
    r"_no_grad": "use ops.stop_gradient on the result instead of a no_grad block",
    r"Only support jit_class": "give the class @ms.jit_class, or move the `with` out of the net",
    r"is not supported in 'construct'|Failed to compile in GRAPH_MODE": "do this in __init__ or outside",
    r"could not get source|source code": "graph mode reads the source: define the net in a .py file",
    r"call depth|[Rr]ecursion": "the compiler sees no end to this recursion or loop; bound it by a constant",
    r"asnumpy|[Nn]umpy": "keep to MindSpore's operators: a tensor has no value while it is compiled",
    r"same name|already exists": "give each Parameter a name of its own, and create it in __init__",
    r"has no attribute|External object": "create the attribute in __init__, and keep cells in nn.CellList",
    r"must be a const|[Cc]onstant": "this must be known while compiling, so it cannot come from a tensor",
    r"^\w+: For (primitive\[|')": (
        "graph mode checks operators before running them, in every branch that depends on a tensor, even "
        "one that PyNative mode never takes"
    ),
}


def extract_reason(error: BaseException) -> str:
    """The error's type and its first sentences, without call stacks, links and excerpts of code."""
    sections = (section for section in re.split(_SEPARATOR_PATTERN, str(error)) if section.strip())
    text = next((section for section in sections if not re.fullmatch(r"- .*\n", section)), "")
    lines = []
    for line in text.strip().splitlines():
        if not line.strip() or re.match(r"\s*(In file |NodeInfo|FunctionGraph ID|node:|At:)", line):
            break
        lines.append(re.sub(r"(For more details|More details|Please refer|You can refer)\b.*", "", line))
    reason = " ".join(" ".join(lines).split())
    reason = reason if len(reason) <= _MAX_REASON_LENGTH else f"{reason[:_MAX_REASON_LENGTH]}..."
    return f"{type(error).__name__}: {reason}"


def is_same_error(one: BaseException, other: BaseException) -> bool:
    """Whether the two say the same, apart from the numbers that the compiler gives to its nodes."""
    first, second = (re.sub(r"0x\w+|\d+", "", extract_reason(error))[:80] for error in (one, other))
    return first == second


def is_out_of_memory(error: BaseException) -> bool:
    match = re.search(r"(?i)out of memory|memory (isn't|is not|not) enough|bad_alloc", str(error))
    return isinstance(error, MemoryError) or bool(match)


def parse_unsupported_syntax(reason: str) -> str | None:
    """The name of the `ast` node that the compiler refused."""
    found = re.search(r"Unsupported (?:statement|expression) '(\w+)'", reason)
    return found[1] if found else None


def is_argument_count_error(reason: str) -> bool:
    return "The parameters number of the function" in reason


def find_hint(reason: str) -> str | None:
    if hint := _SYNTAX_HINTS.get(parse_unsupported_syntax(reason) or ""):
        return hint
    return next((hint for pattern, hint in _HINTS.items() if re.search(pattern, reason)), None)


def parse_locations(text: str) -> Iterator[SourceLocation]:
    """The user's lines that MindSpore's text names, the innermost first."""
    head, _, outermost_first = text.partition("\n# 0 ")
    found = [*re.findall(_LOCATION_PATTERN, head), *reversed(re.findall(_LOCATION_PATTERN, outermost_first))]
    return (get_location(file, int(line)) for file, line in found if is_user_file(file))


def list_error_locations(error: BaseException) -> list[SourceLocation]:
    """The user's lines that an error names, then those that it passed through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    passed = (
        get_location(frame.filename, frame.lineno or 0) for frame in frames if is_user_file(frame.filename)
    )
    return [*parse_locations(str(error)), *passed]


def format_full_text(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
