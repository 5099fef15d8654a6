"""Reading and writing a model's parameters, and the state that its cells keep in Python."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from st_fit.trace import Array, State, hash_batch
from tierkit.mindspore_setup import start_mindspore
from tierkit.mindspore_support.cells import list_cells
from tierkit.mindspore_support.private_api import get_cell_attribute_names, reset_autodiff
from tierkit.mindspore_support.tensors import view_tensor, write_tensor
from tierkit.state import StateSnapshot, is_user_class, preserve_state

ms = start_mindspore()
_STATISTICS = ("moving_mean", "moving_variance", "running_mean", "running_var", "num_batches_tracked")


def to_array(tensor: Any) -> Array:
    """A copy: on CPU `asnumpy` shares the memory that the next step overwrites."""
    return view_tensor(tensor).copy()


def get_parameters_by_name(model: Any) -> dict[str, Any]:
    """The training network's parameters by name. A name that is taken gets a prime."""
    named: dict[str, Any] = {}
    for parameter in model.train_network.get_parameters():
        name = parameter.name
        while name in named:
            name += "'"
        named[name] = parameter
    return named


def list_weight_names(model: Any) -> list[str]:
    """The parameters that training should move. An optimizer's counters move even when nothing is learnt."""
    network = model.predict_network
    optimizers = [cell for _, cell in network.cells_and_names() if _is_optimizer(cell)]
    weights = [p for optimizer in optimizers for p in optimizer.parameters] or network.trainable_params()
    expected = {id(weight) for weight in weights}
    return [name for name, parameter in get_parameters_by_name(model).items() if id(parameter) in expected]


def list_optimizer_state_names(model: Any) -> list[str]:
    optimizers = filter(_is_optimizer, list_model_cells(model))
    owned = {id(parameter) for optimizer in optimizers for parameter in optimizer.get_parameters()}
    return [name for name, parameter in get_parameters_by_name(model).items() if id(parameter) in owned]


def list_model_cells(model: Any) -> list[Any]:
    networks = filter(lambda network: network is not None, (model.train_network, model.eval_network))
    return list(dict.fromkeys(entry.cell for network in networks for entry in list_cells(network)))


def find_foreign_optimizer(model: Any) -> str | None:
    """The class of an optimizer none of whose weights belongs to a layer of the model."""
    cells = list_model_cells(model)
    optimizers = list(filter(_is_optimizer, cells))
    # A training step's cell also lists its optimizer's weights.
    layers = [cell for cell in cells if not any(map(_is_optimizer, (cell, *cell.cells())))]
    used = {id(tensor) for layer in layers for tensor in layer.get_parameters(expand=False)}
    is_foreign = (
        used and optimizers and used.isdisjoint(id(p) for item in optimizers for p in item.parameters)
    )
    return type(optimizers[0]).__name__ if is_foreign else None


def hash_evaluation_weights(model: Any) -> int | None:
    """None if the evaluation network has no weights."""
    parameters = model.eval_network.get_parameters() if model.eval_network is not None else ()
    weights = tuple(view_tensor(item) for item in parameters if not item.name.endswith(_STATISTICS))
    return hash_batch(weights) if weights else None


def _is_optimizer(cell: Any) -> bool:
    # nn, experimental.optim and mint.optim share no base class but Cell.
    return any(base.__name__ == "Optimizer" for base in type(cell).__mro__)


def read_state(model: Any) -> State:
    return {name: to_array(parameter) for name, parameter in get_parameters_by_name(model).items()}


def write_state(model: Any, state: State) -> None:
    for name, parameter in get_parameters_by_name(model).items():
        write_tensor(parameter, state[name])


def read_checkpoint(path: str) -> State:
    return {name: to_array(parameter) for name, parameter in ms.load_checkpoint(path).items()}


class PythonState:
    """The attributes of the user's cells, and the random generators. The cells keep their compiled graphs."""

    def __init__(self, model: Any):
        self._attributes = [
            (cell, {name: value for name, value in vars(cell).items() if _is_user_attribute(name)})
            for cell in list_model_cells(model)
            if is_user_class(type(cell))
        ]
        values = [value for _, fields in self._attributes for value in fields.values() if not callable(value)]
        self._snapshot = StateSnapshot(*values, is_excluded=lambda tensor: isinstance(tensor, ms.Parameter))
        self._generator = ms.get_rng_state()

    def restore_state(self, *, include_generators: bool = True) -> None:
        for cell, fields in self._attributes:
            vars(cell).update(fields)
        self._snapshot.restore_state(include_generators=include_generators)
        if include_generators:
            ms.set_rng_state(self._generator)

    def list_changes(self) -> list[str]:
        return list_changed_numbers(self._attributes)


def _is_user_attribute(name: str) -> bool:
    return name not in get_cell_attribute_names() and not name.startswith("__")


def list_changed_numbers(saved: Iterable[tuple[Any, dict[str, Any]]]) -> list[str]:
    """`saved` pairs objects with their earlier attributes."""
    return [
        f"{type(owner).__name__}.{name}"
        for owner, fields in saved
        for name, value in fields.items()
        if type(value) in (int, float) and is_user_class(type(owner)) and vars(owner).get(name) != value
    ]


@contextmanager
def preserve_model(model: Any) -> Iterator[None]:
    """Restore everything that a fit changes."""
    with preserve_state(model.train_network, model.eval_network):
        try:
            yield
        finally:
            reset_autodiff()
