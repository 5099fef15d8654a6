"""Training a two-layer network in NumPy, in float64. Nothing here touches MindSpore."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from st_fit.trace import Array, Batch, State

FEATURES, HIDDEN = 3, 4


def generate_initial_weights() -> State:
    random = np.random.default_rng(0)
    shapes = {"0.weight": (HIDDEN, FEATURES), "0.bias": (HIDDEN,), "2.weight": (1, HIDDEN), "2.bias": (1,)}
    return {name: random.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def make_batches(sizes: Iterable[int], seed: int) -> list[Batch]:
    """A noisy plane. Every batch differs, and every weight gets a gradient."""
    random = np.random.default_rng(seed)
    batches: list[Batch] = []
    for size in sizes:
        x = random.normal(size=(size, FEATURES))
        y = x @ [[1.5], [-2.0], [0.5]] + 1 + random.normal(0, 0.3, (size, 1))
        batches.append((x.astype(np.float32), y.astype(np.float32)))
    return batches


def _forward(weights: State, x: Array) -> tuple[Array, Array]:
    hidden = np.tanh(x.astype(np.float64) @ weights["0.weight"].T + weights["0.bias"])
    return hidden, hidden @ weights["2.weight"].T + weights["2.bias"]


def compute_loss_and_gradients(weights: State, batch: Batch) -> tuple[float, State]:
    x, y = batch
    hidden, prediction = _forward(weights, x)
    d_output = 2 * (prediction - y) / y.size
    d_hidden = d_output @ weights["2.weight"] * (1 - hidden**2)
    return float(np.mean((prediction - y) ** 2)), {
        "0.weight": d_hidden.T @ x,
        "0.bias": d_hidden.sum(0),
        "2.weight": d_output.T @ hidden,
        "2.bias": d_output.sum(0),
    }


def metrics(weights: State, batches: Sequence[Batch]) -> dict[str, float]:
    """Means over samples, so a short batch counts for less."""
    errors = np.concatenate([_forward(weights, x)[1] - y for x, y in batches])
    return {"mse": float(np.mean(errors**2)), "mae": float(np.mean(np.abs(errors)))}


@dataclass(frozen=True)
class Rule:
    """An optimizer of `mindspore.nn`, and the settings that its formula needs."""

    optimizer: str
    learning_rate: float | list[float]
    options: dict[str, float] = field(default_factory=dict)

    def change(self, step: int, weight: Array, gradient: Array, memory: dict[str, Array]) -> Array:
        """What step number `step`, from 1, takes off `weight`. `memory` is this weight's own."""
        rate = self.learning_rate[step - 1] if isinstance(self.learning_rate, list) else self.learning_rate
        gradient = gradient + self.options.get("weight_decay", 0) * weight
        if self.optimizer == "Adam":
            memory["mean"] = 0.9 * memory.get("mean", 0) + 0.1 * gradient
            memory["square"] = 0.999 * memory.get("square", 0) + 0.001 * gradient**2
            correction = np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            return rate * correction * memory["mean"] / (np.sqrt(memory["square"]) + 1e-8)
        momentum = self.options.get("momentum", 0)
        memory["velocity"] = momentum * memory.get("velocity", 0) + gradient
        if self.options.get("use_nesterov"):
            return rate * (gradient + momentum * memory["velocity"])
        return rate * memory["velocity"]


def train(rule: Rule, batches: Sequence[Batch]) -> tuple[list[float], list[State]]:
    """The loss of each step, and the weights after it."""
    weights = {name: value.astype(np.float64) for name, value in generate_initial_weights().items()}
    memories: dict[str, dict[str, Array]] = {name: {} for name in weights}
    losses, history = [], []
    for step, batch in enumerate(batches, 1):
        loss, gradients = compute_loss_and_gradients(weights, batch)
        weights = {
            name: weight - rule.change(step, weight, gradients[name], memories[name])
            for name, weight in weights.items()
        }
        losses.append(loss)
        history.append(weights)
    return losses, history
