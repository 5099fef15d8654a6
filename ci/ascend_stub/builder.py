"""Construction of the stub for an installed MindSpore, from the symbols that its Ascend plugin needs."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

CHIPS = ("Ascend910B3", "Ascend910A")
_SOURCES = Path(__file__).parent
_CANN_VERSION, _DEVICE_COUNT = "9.1.0", 8
_PYTHON_PATH = "opp/built-in/op_impl/ai_core/tbe"
_CLIENT_PATTERNS = (
    "libmindspore_ge_backend.so",
    "plugin/libmindspore_*ascend.so*",
    "plugin/ascend/lib*.so",
    "plugin/ascend/ms_kernels_symmetric_memory/**/*.so",
)
_LIBRARY_NAMES = (
    *("acl_op_compiler", "acl_tdt_channel", "acl_tdt_queue", "ascend_hal", "c_sec", "ge_runner", "graph"),
    *("hccl", "msprofiler", "nnopbase", "opapi", "platform", "runtime"),
)
_CANN_SYMBOL = re.compile(r"_ZNK?2ge|(acl|Hccl)\w+$|(rt|hal)[A-Z]\w+$")
_ALLOCATOR_SYMBOLS = ("InitHugeMemThreadLocal", "UnInitHugeMemThreadLocal", "ReleaseHugeMem")
# What a generated function returns, by the first pattern that its mangled name matches. An object that is
# constructed or returned by value consists of shared pointers, which must be null to be destroyed.
_BEHAVIOURS = {
    r"_ZN2ge(8OperatorC|15OperatorFactory14CreateOperator)": "ClearThreeWords",
    r"_ZN2ge(12AscendString|10TensorType|10TensorDesc|5Shape|6Tensor|7Promote)C": "ClearTwoWords",
    r"_ZNK2ge\w+?(GetShape|GetOriginShape|GetOutputDesc|GetTensorDesc)E": "ClearTwoWords",
    r"_ZN2ge8Operator\d+(SetAttr|SetInput|AddControlInput)E": "ReturnSelf",
    r"_ZN2ge15OperatorFactory9IsExistOp|acl(tdt|op|rtAllocator)?Create": "ReturnNonzero",
    r"": "ReturnZero",
}
_PRELUDE = """#include <cstring>
extern "C" {
void *ClearTwoWords(void *self) { return memset(self, 0, 2 * sizeof(void *)); }
void *ClearThreeWords(void *self) { return memset(self, 0, 3 * sizeof(void *)); }
void *ReturnSelf(void *self) { return self; }
void *ReturnNonzero(void *) { return (void *)1; }
void *ReturnZero(void *) { return nullptr; }
"""


def find_missing_requirement() -> str | None:
    if platform.machine() != "x86_64":
        return "the stub follows the calling convention of x86-64"
    missing = [program for program in ("g++", "nm", "strings") if not shutil.which(program)]
    return f"{missing[0]} is not on PATH" if missing else None


def build_stub(mindspore_directory: Path, directory: Path) -> None:
    """Does nothing if `directory` was built from the present sources."""
    specification = "".join(path.read_text() for path in sorted(_SOURCES.glob("*.*")))
    stamp = directory / "stamp"
    if stamp.exists() and stamp.read_text() == specification:
        return
    shutil.rmtree(directory, ignore_errors=True)
    _write_file(directory / "generated.cc", _generate_source(_list_symbols(mindspore_directory / "lib")))
    library = directory / "lib64/libascendcl.so"
    library.parent.mkdir()
    # The wheel uses the old ABI of std::string.
    options = ["-std=c++17", "-shared", "-fPIC", "-D_GLIBCXX_USE_CXX11_ABI=0", "-o", str(library)]
    subprocess.run(["g++", *options, _SOURCES / "runtime.cc", directory / "generated.cc"], check=True)
    for name in _LIBRARY_NAMES:
        library.with_name(f"lib{name}.so").symlink_to(library.name)
    for name in ("hccl", "impl", "tbe", "te", "topi"):
        package = directory / _PYTHON_PATH / name / "__init__.py"
        _write_file(package, (_SOURCES / "operator_compiler.py").read_text())
    _write_file(directory / "compiler/version.info", f"Version={_CANN_VERSION}\n")
    rows = "".join(f'echo "| {index} ${{TIERKIT_DRY_RUN#Ascend}} | OK |"\n' for index in range(_DEVICE_COUNT))
    _write_file(directory / "bin/npu-smi", f"#!/bin/sh\n{rows}").chmod(0o755)
    stamp.write_text(specification)


def get_variables(directory: Path, chip: str, search_path: str) -> dict[str, str]:
    """What CANN's set_env.sh would set. `TIERKIT_DRY_RUN` also tells tierkit that values mean nothing."""
    return {
        "TIERKIT_DRY_RUN": chip,
        "ASCEND_HOME_PATH": str(directory),
        "ASCEND_OPP_PATH": str(directory / "opp"),
        "LD_LIBRARY_PATH": str(directory / "lib64"),
        "PYTHONPATH": str(directory / _PYTHON_PATH),
        "PATH": f"{directory / 'bin'}:{search_path}",
        # A cached executor would be a null pointer. Inlined branches need more cores than a small host has.
        "MS_DEV_RUNTIME_CONF": "aclnn_cache_queue_length:0,switch_inline:False",
    }


def _list_symbols(library_directory: Path) -> list[str]:
    """Those that the plugin links to, and the names that it passes to dlsym."""
    clients = [path for pattern in _CLIENT_PATTERNS for path in library_directory.glob(pattern)]
    linked = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *clients], text=True).split()
    texts = subprocess.check_output(["strings", "--data", *clients], text=True).splitlines()
    names = {*_ALLOCATOR_SYMBOLS, *filter(_CANN_SYMBOL.match, linked)}
    names |= {name for name in texts if _CANN_SYMBOL.match(name) and not name.startswith("_Z")}
    names |= {f"{name}GetWorkspaceSize" for name in names if name.startswith("aclnn")}
    return sorted(name for name in names if name.isidentifier())


def _generate_source(symbols: list[str]) -> str:
    """Weak aliases, so that a definition in runtime.cc takes precedence."""
    lines = [
        f'void *{symbol}(void *) __attribute__((weak, alias("{behaviour}")));\n'
        for symbol in symbols
        for behaviour in [next(name for pattern, name in _BEHAVIOURS.items() if re.match(pattern, symbol))]
    ]
    return f"{_PRELUDE}{''.join(lines)}}}\n"


def _write_file(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
