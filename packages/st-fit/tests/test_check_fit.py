"""check_fit, as a user calls it."""

import pickle
import subprocess
import sys

import fit_breakages
import numpy as np
import pytest

from st_fit import BrokenPromiseError, UncheckedWarning, check_fit
from st_fit.recording import create_dataset, record_fit
from st_fit.report import PROMISES
from st_fit.state import ms, read_state, write_state
from st_fit.suite.problem import MOMENTUM as RULE
from st_fit.suite.problem import TRAIN, VALID, assert_equals_numpy, create_model, wrap_in_model
from st_fit.suite.reference import Rule, make_batches
from st_fit.trace import Plan, list_changed_names
from tierkit.errors import InputError, NotCheckedError

pytestmark = pytest.mark.filterwarnings("error::st_fit.UncheckedWarning")
nn = ms.nn


def generate_noisy_data(rows=30):
    """Shuffled, randomly augmented, and with a last short batch."""
    ((x, y),) = make_batches([rows], seed=5)
    dataset = ms.dataset.NumpySlicesDataset((x, y), ["x", "y"], shuffle=True)
    return dataset.map(lambda x: x + np.random.normal(0, 0.1, x.shape).astype(x.dtype), "x").batch(8)


def build_model(*layers):
    return wrap_in_model(nn.SequentialCell(nn.Dense(3, 16), *layers, nn.Dense(16, 1)))


def get_failure_report(*arguments, **options):
    with pytest.raises(BrokenPromiseError) as caught:
        check_fit(*arguments, **options)
    assert str(caught.value).startswith(f"Model.fit broke: {', '.join(caught.value.report.broken)}\n")
    return caught.value.report


@pytest.mark.usefixtures("ms_mode")
def test_shuffled_and_augmented_data_is_fully_checked():
    report = check_fit(build_model(nn.BatchNorm1d(16)), generate_noisy_data(), generate_noisy_data())
    assert set(report.kept) == set(PROMISES) - {"sinking"}
    assert str(report).endswith("13 kept, 0 broken, 0 not checked")


@pytest.mark.usefixtures("ms_mode")
def test_dropout_is_checked_and_stays_random_afterwards():
    model = build_model(nn.Dropout(p=0.5))
    report = check_fit(model, create_dataset(TRAIN), create_dataset(VALID))
    assert report
    assert "fixed values" in report.kept["resume"]
    start = read_state(model)
    first = record_fit(model, TRAIN, [], Plan(1)).losses
    write_state(model, start)
    assert not np.array_equal(record_fit(model, TRAIN, [], Plan(1)).losses, first)


def test_dropout_hides_no_other_fault(monkeypatch):
    fit_breakages.stale_metrics(monkeypatch)
    report = get_failure_report(build_model(nn.Dropout(p=0.5)), create_dataset(TRAIN), create_dataset(VALID))
    assert list(report.broken) == ["metrics"]


@pytest.mark.parametrize(
    ("breakage", "promises"),
    [
        ("no_update", ["learning", "updates"]),
        ("each_step_twice", ["updates"]),
        ("momentum_lost_between_epochs", ["updates"]),
        ("repeated_batch", ["batches", "updates"]),
        ("stale_metrics", ["metrics"]),
        ("validation_an_epoch_early", ["callbacks", "schedule"]),
        ("validation_in_training_mode", ["modes"]),
        ("validation_moves_a_weight", ["evaluation"]),
        ("initial_epoch_ignored", ["resume"]),
        ("checkpoint_loses_momentum", ["resume"]),
        ("stop_ignored", ["stop"]),
        ("callback_never_called", ["callbacks"]),
    ],
)
def test_it_names_the_broken_promise(breakage, promises, monkeypatch):
    getattr(fit_breakages, breakage)(monkeypatch)
    report = get_failure_report(
        create_model(), create_dataset(TRAIN), create_dataset(VALID), valid_frequency=[1, 2]
    )
    assert list(report.broken) == promises


def test_a_wrong_update_shows_at_a_tiny_learning_rate(monkeypatch):
    fit_breakages.each_step_twice(monkeypatch)
    assert "updates" in get_failure_report(create_model(Rule("SGD", 1e-6)), create_dataset(TRAIN)).broken


def test_an_optimizer_that_learns_nothing():
    assert list(get_failure_report(create_model(Rule("Adam", 0.0)), create_dataset(TRAIN)).broken) == [
        "learning"
    ]


def test_a_nan_in_the_data():
    x, y = TRAIN[0]
    report = get_failure_report(create_model(), create_dataset([TRAIN[1], (x, y * np.nan)]))
    assert report.broken == {"finite": "the loss of step 2 is nan"}


def test_a_metric_that_forgets_to_clear():
    class Count(ms.train.Metric):
        total = 0

        def clear(self):
            pass

        def update(self, prediction, label):
            self.total += len(label)

        def eval(self):
            return self.total

    network, count = nn.Dense(3, 1), Count()
    model = ms.train.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params()), {"count": count})
    report = get_failure_report(model, create_dataset(TRAIN), create_dataset(VALID))
    assert report.broken == {"metrics": "count after epoch 2 is 32, not 16"}
    assert count.total == 0


def test_a_generator_that_is_spent_after_one_epoch():
    class Source:
        rows = iter(TRAIN)

        def __iter__(self):
            return self.rows

        def __len__(self):
            return len(TRAIN)

    report = get_failure_report(create_model(), ms.dataset.GeneratorDataset(Source(), ["x", "y"]))
    assert list(report.broken) == ["data"]
    assert "announces 4 batches, but epoch 2 gave 0" in report.broken["data"]


def test_a_fit_that_raises_leaves_the_model_as_found():
    model = create_model()
    before = read_state(model)
    too_wide = (np.ones((8, 5), np.float32), TRAIN[0][1])
    report = get_failure_report(model, create_dataset(TRAIN), create_dataset([too_wide]))
    assert list(report.broken) == ["runs"]
    assert list(report.kept) == ["data"]
    assert not list_changed_names(before, read_state(model))


def test_a_failed_training_step_does_not_spoil_the_next_check():
    too_wide = (np.ones((8, 5), np.float32), TRAIN[0][1])
    assert list(get_failure_report(create_model(), create_dataset([too_wide])).broken) == ["runs"]
    model = create_model(Rule("AdamWeightDecay", 0.01))
    assert "learning" in check_fit(model, create_dataset(TRAIN), create_dataset(VALID)).kept


def test_a_missing_kernel_is_not_a_broken_promise():
    network = nn.Dense(3, 1)
    optimizer = nn.LARS(nn.Momentum(network.trainable_params(), 0.01, 0.9))
    with pytest.raises(NotCheckedError, match="no kernel for LARSUpdate"):
        check_fit(ms.train.Model(network, nn.MSELoss(), optimizer), create_dataset(TRAIN))


@pytest.mark.usefixtures("ms_mode")
def test_the_model_and_data_sets_are_left_as_found():
    model, train, valid = create_model(), create_dataset(TRAIN), create_dataset(VALID)
    model.predict_network[0].set_train(False)
    cells = [cell for _, cell in model.train_network.cells_and_names()]
    before, flags = read_state(model), [(cell.training, cell.phase) for cell in cells]

    check_fit(model, train, valid)

    assert not list_changed_names(before, read_state(model))
    assert [(cell.training, cell.phase) for cell in cells] == flags
    # Equal values are not enough: it must go on to train as a new model would.
    assert_equals_numpy(record_fit(model, TRAIN, VALID, Plan(2)), RULE)
    create_model().fit(1, train, valid)


def test_a_network_that_is_its_own_training_step():
    network = nn.Dense(3, 1)
    step = nn.TrainOneStepCell(
        nn.WithLossCell(network, nn.MSELoss()), nn.SGD(network.trainable_params(), 0.0)
    )
    assert list(get_failure_report(ms.train.Model(step), create_dataset(TRAIN)).broken) == ["learning"]


def test_it_says_what_it_could_not_check():
    with pytest.warns(UncheckedWarning, match="ignores sinking on CPU") as caught:
        report = check_fit(create_model(), create_dataset(TRAIN), dataset_sink_mode=True, max_batches=2)
    assert caught[0].filename == __file__
    assert not report
    assert list(report.unchecked) == ["data", "schedule", "evaluation", "metrics", "sinking"]
    assert "the first 2 of train_dataset's 4 batches" in report.unchecked["data"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": nn.ReLU()},
        {"train_dataset": TRAIN},
        {"valid_dataset": VALID},
        {"epochs": 1},
        {"epochs": 2.0},
        {"valid_frequency": 0},
        {"valid_frequency": (1, 2)},
        {"dataset_sink_mode": "yes"},
        {"sink_size": 0},
        {"max_batches": 0},
        {"tolerance": float("nan")},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises(InputError, match=f"^{next(iter(wrong))} must be"):
        check_fit(**{"model": create_model(), "train_dataset": create_dataset(TRAIN), **wrong})


def test_unusable_inputs():
    def fail(_):
        raise OSError("corrupt image")

    with pytest.raises(InputError, match="no metrics"):
        check_fit(ms.train.Model(nn.Dense(3, 1), nn.MSELoss()), create_dataset(TRAIN), create_dataset(VALID))
    with pytest.raises(InputError, match="train_dataset has no batches"):
        check_fit(create_model(), create_dataset(TRAIN).batch(9, drop_remainder=True))
    with pytest.raises(InputError, match=r"(?s)train_dataset cannot be read.*corrupt image"):
        check_fit(create_model(), create_dataset(TRAIN).map(fail, "column0"))


def test_the_error_crosses_processes():
    report = get_failure_report(create_model(Rule("SGD", 0.0)), create_dataset(TRAIN[:1]))
    error = BrokenPromiseError(report)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_importing_the_package_imports_no_framework():
    code = "import sys, st_fit; sys.exit('mindspore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.usefixtures("ms_mode")
def test_training_with_a_check_in_the_middle_is_unchanged():
    def train_model(is_checked):
        ms.set_seed(1)
        ms.manual_seed(1)
        model, dataset = build_model(nn.BatchNorm1d(16)), create_dataset(TRAIN)
        model.train(1, dataset)
        if is_checked:
            check_fit(model, dataset, create_dataset(VALID))
        model.train(1, dataset)
        return {name: array.tolist() for name, array in read_state(model).items()}

    assert train_model(True) == train_model(False)
