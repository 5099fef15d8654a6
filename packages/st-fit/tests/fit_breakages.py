"""Ways of breaking MindSpore's fit. Each takes pytest's monkeypatch."""

from mindspore.train.callback import _checkpoint
from mindspore.train.callback._callback import CallbackManager

from st_fit.recording import create_dataset
from st_fit.state import ms, read_state, write_state

Model = ms.train.Model


class Meddler(ms.train.Callback):
    """A class of our own, because fit leaves MindSpore's callbacks out of validation."""


def _alter_fit(patch, alter):
    """`alter(model, arguments)` edits the arguments of each fit."""
    real = Model.fit

    def fit(self, epoch, train_dataset, valid_dataset=None, **options):
        arguments = {"train_dataset": train_dataset, "valid_dataset": valid_dataset, **options}
        alter(self, arguments)
        real(self, epoch, **arguments)

    patch.setattr(Model, "fit", fit)


def _alter_batches(patch, alter):
    def rebuild(_, arguments):
        rows = arguments["train_dataset"].create_tuple_iterator(num_epochs=1, output_numpy=True)
        arguments["train_dataset"] = create_dataset(
            alter([tuple(column.copy() for column in row) for row in rows])
        )

    _alter_fit(patch, rebuild)


def _inject_callback(patch, hook, action):
    """Run `action(model, callback_arguments)` at a hook, ahead of the other callbacks."""

    def add(model, arguments):
        meddler = Meddler()
        setattr(meddler, hook, lambda run: action(model, run.original_args()))
        arguments["callbacks"] = [meddler, *arguments.get("callbacks", [])]

    _alter_fit(patch, add)


def no_update(patch):
    start = {}
    _alter_fit(patch, lambda model, _: start.update(read_state(model)))
    _inject_callback(patch, "on_train_step_end", lambda model, _: write_state(model, start))


def each_step_twice(patch):
    _inject_callback(
        patch,
        "on_train_step_begin",
        lambda model, observed: model.train_network(*observed.train_dataset_element),
    )


def momentum_lost_between_epochs(patch):
    def forget(model, _):
        state = read_state(model)
        write_state(model, {name: value * ("moments" not in name) for name, value in state.items()})

    _inject_callback(patch, "on_train_epoch_begin", forget)


def wrong_adam_formula(patch):
    real = ms.nn.Adam
    patch.setattr(ms.nn, "Adam", lambda *arguments: real(*arguments, beta2=0.99))


def skipped_batch(patch):
    _alter_batches(patch, lambda batches: batches[1:])


def repeated_batch(patch):
    _alter_batches(patch, lambda batches: [batches[0], *batches[:-1]])


def dropped_short_batch(patch):
    _alter_batches(patch, lambda batches: [batch for batch in batches if len(batch[0]) == len(batches[0][0])])


def stale_metrics(patch):
    patch.setattr(Model, "_clear_metrics", lambda self: None)


def validation_an_epoch_early(patch):
    real = Model._should_eval
    patch.setattr(Model, "_should_eval", staticmethod(lambda epoch, frequency: real(epoch + 1, frequency)))


def validation_on_training_data(patch):
    _alter_fit(patch, lambda _, arguments: arguments.update(valid_dataset=arguments["train_dataset"]))


def validation_in_training_mode(patch):
    patch.setattr(Model, "_check_network_mode", lambda self, network, _: network.set_train(True))


def validation_moves_a_weight(patch):
    def perturb_weight(model, _):
        weight = model.predict_network.trainable_params()[0]
        ms.ops.assign(weight, weight * 1.000001)

    _inject_callback(patch, "on_eval_step_end", perturb_weight)


def wrong_frequency_accepted(patch):
    _alter_fit(patch, lambda _, arguments: arguments.update(valid_frequency=1))


def initial_epoch_ignored(patch):
    _alter_fit(patch, lambda _, arguments: arguments.update(initial_epoch=0))


def stop_ignored(patch):
    patch.setattr(ms.train.RunContext, "get_stop_requested", lambda self: False)


def callback_never_called(patch):
    patch.setattr(CallbackManager, "on_eval_epoch_end", lambda self, context: None)


def checkpoint_loses_momentum(patch):
    real = ms.save_checkpoint

    def save(network, path, *_, **__):
        real(
            [{"name": p.name, "data": p * ("moments" not in p.name)} for p in network.get_parameters()], path
        )

    patch.setattr(ms, "save_checkpoint", save)
    patch.setattr(_checkpoint, "save_checkpoint", save)
