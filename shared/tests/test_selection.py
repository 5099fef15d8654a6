import json
import re

import pytest

from tierkit.hardware.devices import Device, Tier
from tierkit.plugin.marker_rules import Host, select_test

X86, ARM = Host("x86", "linux"), Host("arm", "linux")
CPU, GPU = Tier("cpu"), Tier("gpu", (Device(0, "V100"),))
A1, A2, A3 = (Tier("ascend", (Device(0, chip),)) for chip in ("910B", "910B3", "Ascend910"))


def suite(**tests):
    """A test file in which each test has the given markers."""
    parts = ["import pytest"]
    for name, marks in tests.items():
        parts += [*(f"@pytest.mark.{mark}" for mark in marks.split()), f"def test_{name}(): pass"]
    return "\n".join(parts)


def passed(result):
    return re.findall(r"PASSED \S+::test_(\w+)", result.stdout.str())


@pytest.mark.parametrize(
    ("mark", "machines"),
    [
        ("platform_x86_cpu", [(CPU, X86)]),
        ("platform_arm_cpu", [(CPU, ARM)]),
        ("cpu_linux", [(CPU, X86), (CPU, ARM)]),
        ("cpu_windows", []),
        ("platform_x86_gpu_training", [(GPU, X86)]),
        ("platform_gpu", [(GPU, X86), (GPU, ARM)]),
        ("platform_arm_ascend_training", [(A1, ARM)]),
        ("platform_ascend", [(A1, X86), (A1, ARM)]),
        ("platform_arm_ascend910b_training", [(A2, ARM), (A3, ARM)]),
        ("platform_ascend910b", [(A2, X86), (A2, ARM), (A3, X86), (A3, ARM)]),
        ("platform_ascend310p", []),
    ],
)
def test_platform_markers_respect_architecture_and_generation(mark, machines):
    everywhere = [(tier, host) for tier in (CPU, GPU, A1, A2, A3) for host in (X86, ARM)]
    assert [
        (tier, host) for tier, host in everywhere if select_test({mark}, tier, None, host).selected
    ] == machines


def test_without_options_it_only_registers_markers(pytester, run_pytest):
    pytester.makepyfile(suite(a="level0 platform_ascend env_single", b="cpu_linux onecard essential", c=""))
    result = run_pytest("--strict-markers")
    result.assert_outcomes(passed=3)
    assert not (pytester.path / "results").exists()


@pytest.mark.parametrize("extra", [[], ["-n", "2"]], ids=["alone", "xdist"])
def test_selects_both_dialects_and_lists_what_nothing_selects(pytester, run_pytest, extra):
    pytester.makepyfile(
        suite(
            stacked="level0 platform_x86_cpu platform_arm_cpu env_onecard",
            arg_mark="level2 cpu_linux onecard",
            other_level="level1 cpu_linux",
            other_tier="level0 platform_gpu",
            misspelt="levle0 cpu_linux",
            misspelt_platform="level0 platform_x86_cpu_training",
            bare="",
        )
    )
    result = run_pytest("--tier", "CPU", "--level", "0,2", "-rp", *extra)
    assert sorted(passed(result)) == ["arg_mark", "stacked"]
    result.stdout.fnmatch_lines(
        [
            "*3 left out for their markers*",
            "*test_misspelt: levle0 is not a marker; did you mean level0?",
            "*test_misspelt_platform: platform_x86_cpu_training is not a marker; did you mean platform_x86_*",
            "*test_bare: has no platform marker; has no level marker",
        ]
    )


@pytest.mark.parametrize(
    "marks", ["level1 cpu_linux", "level0 cpu_linux skip", "level0 cpu_linux env_cluster"]
)
def test_a_run_in_which_no_test_ran_fails(pytester, run_pytest, marks):
    pytester.makepyfile(suite(only=marks))
    result = run_pytest("--tier", "cpu", "--level", "0")
    assert result.ret == pytest.ExitCode.NO_TESTS_COLLECTED
    result.stdout.fnmatch_lines(["No test ran, so nothing was checked."])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tier", "ascend"], "*--tier ascend: npu-smi failed: no driver"),
        (["--level", "5"], "*levels from 0 to 4*"),
    ],
)
def test_an_absent_tier_or_level_is_refused(run_pytest, arguments, message):
    result = run_pytest(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_too_few_cards_is_a_stated_skip(pytester, run_pytest, ascend):
    ascend(4)
    pytester.makepyfile(
        suite(eight="platform_ascend910b allcards", four="platform_ascend910b env_single(cards=4)")
    )
    result = run_pytest("--tier", "ascend", "-rp")
    assert passed(result) == ["four"]
    result.stdout.fnmatch_lines(["1 skipped: needs 8 cards, and this machine shows 4"])


def test_mindspore_does_not_fall_back_to_the_cpu(pytester, run_pytest, ascend):
    ascend(1)
    pytester.makepyfile("import mindspore\n" + suite(a="platform_ascend910b"))
    result = run_pytest("--tier", "ascend")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*MindSpore cannot open Ascend*"])


def test_each_worker_holds_a_card_and_a_whole_machine_test_runs_alone(pytester, run_pytest, ascend):
    ascend(3, health={1: "Alarm"})
    pytester.makepyfile("""
        import json, os, time, pytest
        pytestmark = pytest.mark.platform_ascend910b
        alone = pytest.mark.env_single(cards=2)

        @pytest.mark.parametrize("n", [pytest.param(n, marks=[alone] * (n % 5 == 2)) for n in range(12)])
        def test_it(n, tier, worker_id):
            start = time.monotonic()
            time.sleep(0.1)
            assert os.environ["DEVICE_ID"] == str(tier.device_id)
            with open(f"{n}.json", "w") as file:
                json.dump([n % 5 == 2, worker_id, tier.device_id, start, time.monotonic()], file)
    """)
    result = run_pytest("--tier", "ascend", "-n", "4")
    result.assert_outcomes(passed=12)
    result.stdout.fnmatch_lines(["workers: 2, not 4: each needs a card of its own"])
    runs = [json.loads(path.read_text()) for path in pytester.path.glob("*.json")]
    assert {(worker, device) for _, worker, device, _, _ in runs} == {("gw0", 0), ("gw1", 2)}
    for alone, _, _, start, end in runs:
        if alone:
            assert sum(other[3] < end and start < other[4] for other in runs) == 1


def test_ms_mode_runs_both_modes_and_restores_the_context(pytester, run_pytest):
    pytester.makepyfile("""
        import os, platform, mindspore as ms
        seen = []

        def test_both(ms_mode):
            seen.append((ms_mode, ms.get_context("mode")))
            ms.set_context(mode=ms.GRAPH_MODE)

        def test_afterwards():
            assert seen == [("graph", ms.GRAPH_MODE), ("pynative", ms.PYNATIVE_MODE)]
            assert ms.get_context("mode") == ms.PYNATIVE_MODE
    """)
    run_pytest().assert_outcomes(passed=3)
