from xml.etree import ElementTree

import psutil
import pytest

from tierkit.reporting.runs import find_runs

TROUBLE = """
    import ctypes, os, subprocess, time, pytest
    pytestmark = [pytest.mark.cpu_linux, pytest.mark.level0]
    state = []

    def test_first(record):
        state.append(1)
        record.note("from another process")
        with open("orphan", "w") as file:
            file.write(str(subprocess.Popen(["sleep", "300"], start_new_session=True).pid))

    def test_segfault():
        print("last words")
        ctypes.string_at(0)

    def test_exit():
        os._exit(0)

    @pytest.mark.deadline(1)
    def test_hang():
        time.sleep(300)

    def test_assertion():
        assert [1, 2] == [1, 3]

    @pytest.mark.skip(reason="not today")
    def test_skip(): ...

    class TestLast:
        @pytest.mark.parametrize("n", [1, 2])
        def test_fresh(self, n, capsys, tmp_path):
            print("seen")
            assert capsys.readouterr().out == "seen\\n"
            assert not state

    @pytest.mark.level1
    def test_deselected_by_name(): assert False
"""


@pytest.mark.parametrize("extra", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_a_crash_or_hang_fails_alone_with_its_output(pytester, run_pytest, extra):
    pytester.makepyfile(test_trouble=TROUBLE)
    result = run_pytest("--isolate", "--tier", "cpu", "--junitxml=out.xml", "-k", "not by_name", *extra)
    result.assert_outcomes(passed=3, failed=4, skipped=1)
    for lines in (
        ["The test's process was killed by SIGSEGV.", "*Captured stdout*", "last words"],
        ["The test's process exited with code 0."],
        ["*did not end within 1 s*", '*test_trouble.py", line * in test_hang'],
        ["*At index 1 diff: 2 != 3"],
        ["note: from another process"],
    ):
        result.stdout.fnmatch_lines(lines)
    cases = ElementTree.parse(pytester.path / "out.xml").iter("testcase")
    failed = {case.get("name") for case in cases if case.find("failure") is not None}
    assert failed == {"test_segfault", "test_exit", "test_hang", "test_assertion"}
    orphan = int((pytester.path / "orphan").read_text())
    assert not psutil.pid_exists(orphan) or psutil.Process(orphan).status() == psutil.STATUS_ZOMBIE


def test_what_a_file_does_at_import_stays_with_it(pytester, run_pytest):
    pytester.makepyfile(
        test_a="""
            import mindspore as ms
            ms.set_context(mode=ms.GRAPH_MODE)
            def test_graph(): assert ms.get_context("mode") == ms.GRAPH_MODE
        """,
        test_b="""
            import mindspore as ms, pytest
            TWO = ms.ops.add(ms.Tensor([1.0]), 1).asnumpy()
            @pytest.mark.parametrize("n", [1, 2])
            def test_after_an_operator(n):
                assert ms.get_context("mode") == ms.PYNATIVE_MODE
                assert ms.ops.mul(ms.Tensor(TWO), n).asnumpy() == 2 * n
        """,
        test_c="import ctypes; ctypes.string_at(0)",
        test_d="import no_such_module",
        test_e="import pytest; pytest.importorskip('no_such_module')",
        test_f="""
            import mindspore as ms
            class TestOne:
                def test_named(self): assert ms.ops.relu(ms.Tensor([-1.0])).asnumpy() == 0
                def test_not_named(self): assert False
        """,
    )
    files = [f"test_{letter}.py" for letter in "abcde"]
    result = run_pytest("--isolate", "--deadline", "60", *files, "test_f.py::TestOne::test_named")
    result.assert_outcomes(passed=4, errors=2, skipped=1)
    result.stdout.fnmatch_lines(["*imported it was killed by SIGSEGV*", "*No module named 'no_such_module'*"])


def test_it_works_with_coverage_reruns_and_timeouts(pytester, run_pytest):
    pytester.makepyfile(
        measured="def add(a, b):\n    return a + b\n",
        test_plugins="""
        import os, time, pytest, measured
        pytestmark = [pytest.mark.cpu_linux, pytest.mark.level0]

        def test_covers():
            assert measured.add(1, 2) == 3

        @pytest.mark.flaky(reruns=1)
        def test_passes_on_a_rerun():
            is_rerun = os.path.exists("first")
            open("first", "w").close()
            assert is_rerun

        @pytest.mark.timeout(1)
        def test_hangs():
            time.sleep(100)
        """,
    )
    result = run_pytest("--isolate", "--tier=cpu", "--cov=measured", "--results=run")
    result.stdout.fnmatch_lines(["measured.py*100%"])
    (run,) = find_runs([pytester.path / "run"])
    assert [(item.outcome, item.rerun_count) for item in run.outcomes] == [
        ("passed", 0),
        ("passed", 1),
        ("failed", 0),
    ]
