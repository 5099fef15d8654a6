import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from st_resnet_4p.command import main
from st_resnet_4p.config.profile_loading import PROFILES, gather_values, to_profile, to_toml
from st_resnet_4p.training import schedules
from tierkit.errors import InputError

CLEAN = 'base = "smoke"\n[thor]\nrate = 0.5\n[thor.gates]\nloss = "< 3"\n[net]\nconvolutions = "native"\n'


def load(profile="digits", **changes):
    return to_profile(gather_values(profile, changes))


def test_imagenet_has_upstreams_gates_and_configuration():
    profile = load("imagenet")
    assert vars(profile.momentum.gates) == {"accuracy": (">", 0.1), "loss": None, "step_time": ("<", 26)}
    assert vars(profile.thor.gates) == {"accuracy": None, "loss": ("<", 7), "step_time": None}
    assert (profile.net.blocks, profile.net.width, profile.net.classes) == ((3, 4, 6, 3), 64, 1001)
    assert schedules.compute_rates(profile.thor, 200, 100)[150] == pytest.approx(
        0.05803 * (1 - 1.5 / 53) ** 4.04839
    )
    assert schedules.compute_dampings(profile.thor, 200, 100)[150] == pytest.approx(0.02714 * 0.50036**0.15)
    assert schedules.compute_rates(profile.momentum, 200, 100)[150] == pytest.approx(
        0.05 * (1 + np.cos(np.pi / 60))
    )


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.upper(),
        CLEAN.replace(" = ", "\t=  ").replace('"smoke"', '" smoke "').replace("< 3", "<3 "),
        CLEAN.replace('"< 3"', "3").replace("0.5", '"0.5"'),
    ],
)
def test_a_file_gives_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "mine.toml").write_bytes(saved.encode())
    expected = load("smoke", thor={"rate": 0.5, "gates": {"loss": "< 3"}}, net={"convolutions": "native"})
    assert load(tmp_path / "mine.toml") == expected != load("smoke")


def test_flags_win_over_the_file_whose_data_path_is_relative_to_it(tmp_path):
    (tmp_path / "mine.toml").write_text('[data]\npath = "pictures"\nbatch = 4')
    data = load(tmp_path / "mine.toml", data={"batch": "6"}).data
    assert (data.path, data.batch) == (str(tmp_path / "pictures"), 6)


def test_steps_replace_the_profiles_epochs(make_plan):
    assert make_plan(profile="imagenet").steps == 22
    assert make_plan(profile="imagenet").warm_up_steps == 11
    shortened = make_plan(changes={"momentum.steps": 5}, profile="imagenet")
    assert (shortened.steps, shortened.warm_up_steps) == (5, 2)


@pytest.mark.parametrize("name", PROFILES)
def test_a_shown_profile_reads_back(name, tmp_path):
    (tmp_path / "shown.toml").write_text(to_toml(gather_values(name)))
    assert load(tmp_path / "shown.toml") == load(name)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.sampled_from(sorted(gather_values())),
    st.text(max_size=6) | st.floats() | st.integers() | st.lists(st.integers()),
)
def test_any_value_is_taken_or_refused_by_name(name, value):
    try:
        to_profile(gather_values("digits", {name: value}))
    except InputError as error:
        assert name in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "thor.dampng=1"], "did you mean 'thor.damping'"),
        (["--set", "rate=1"], "write momentum.rate or thor.rate"),
        (["--set", "thor.rate=nan"], "thor.rate must be a number"),
        (["--set", "thor.gates.loss=> 1"], "thor.gates.loss must be"),
        (["--set", "thor.rate"], "NAME=VALUE"),
        (["--set", "data.batch=512"], "too few for 4 ranks"),
        (["--set", "net.classes=5"], "the data has 10"),
        (["--set", "run.stop_at_accuracy=0.8"], "needs run.evaluate_every"),
        (["--profile", "imagnet"], "did you mean 'imagenet'"),
        (["--profile", "imagenet"], "set ST_RESNET_4P_IMAGENET"),
        (["--profile", "/dev/null"], "sets no value"),
        (["--data", "no such directory"], "No such file"),
        (["--data", "."], "is empty"),
        (["--data", ""], "--data is empty"),
        (["--baseline", "none.json"], "cannot read none.json"),
        (["--local-ranks", "3"], "cannot be distributed"),
        (["--local-ranks", "2"], "--master-port"),
        (["--node-rank", "1"], "below the number of nodes"),
    ],
)
def test_bad_input_is_reported_before_anything_starts(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ST_RESNET_4P_IMAGENET", raising=False)
    assert main([*arguments, "--device-target", "cpu"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
