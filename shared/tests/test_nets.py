import sys

import pytest

from tierkit.errors import InputError
from tierkit.models.loading import load_net, parse_net
from tierkit.models.source_locations import is_user_file


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def write_file(name, text, **options):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, **options)
        return name

    return write_file


def test_two_files_of_one_name_with_their_neighbours(write):
    write("a b/neighbour_of_a.py", "SIZE = 1")
    first = write("a b/net.py", "from neighbour_of_a import SIZE\ndef TestNet(): return SIZE")
    second = write("b/net.py", "def Other():\n    return 2\n", encoding="utf-8-sig", newline="\r\n")
    assert [load_net(parse_net(name)) for name in (first, f"{second}:Other")] == [1, 2]


@pytest.mark.parametrize(
    "arguments", ["a=1, b='x', c=True", "a=1,b=x,c=true", '{"a": 1, "b": "x", "c": true}']
)
def test_a_factory_with_arguments(arguments):
    assert load_net(parse_net("builtins:dict", arguments)) == {"a": 1, "b": "x", "c": True}


@pytest.mark.parametrize(
    ("code", "name", "arguments", "message"),
    [
        ("", "nte.py", None, "no such file: nte.py; did you mean 'net.py'"),
        ("class Net: ...", "net.py", None, "defines no TestNet; it defines Net"),
        ("\ndef TestNet(): 1 / 0", "net.py", None, r"ZeroDivisionError.*\n.*net.py:2: def TestNet"),
        ("import json\njson.loads('')", "net.py", None, r"cannot import.*\n.*net.py:2: json.loads"),
        ("def (", "net.py", None, r"SyntaxError.*\n.*net.py:1"),
        ("raise SystemExit(0)", "net.py", None, "cannot import"),
        ("", "net.py", "__import__('os').getcwd()", "give literals"),
        ("", "no.such:net", None, "No module named 'no'"),
    ],
)
def test_errors_name_the_cause_and_the_users_line(write, code, name, arguments, message):
    write("net.py", code)
    with pytest.raises(InputError, match=message):
        load_net(parse_net(name, arguments))


def test_whose_file_a_frame_is_in():
    site = "/env/lib/python3.12/site-packages"
    for name in ("/home/me/mindspore/net.py", f"{site}/mindcv/vit.py", f"{site}/ut_compile/suite/cases.py"):
        assert is_user_file(name)
    for name in (
        f"{site}/mindspore/nn/cell.py",
        "/usr/lib/python3.10/runpy.py",
        "<string>",
        "/r/src/tierkit/a.py",
    ):
        assert not is_user_file(name)
