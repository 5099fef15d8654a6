"""What differs between Keras's backends. Only the active one is imported."""

from typing import Any, NamedTuple

import keras


class Distribution(NamedTuple):
    replica_count: int = 1
    has_other_workers: bool = False
    worker_name: str | None = None


def wait_for_backend() -> None:
    """Return when the work that the backend has queued is complete."""
    backend = keras.config.backend()
    if backend == "tensorflow":
        from tf_hooks.devices import wait_for_devices

        wait_for_devices()
    elif backend == "jax":
        import jax

        jax.block_until_ready(jax.live_arrays())
    elif backend == "torch":
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elif torch.backends.mps.is_available():
            torch.mps.synchronize()


def get_distribution(model: Any) -> Distribution:
    backend = keras.config.backend()
    if backend == "tensorflow":
        strategy = model.distribute_strategy
        count, resolver = strategy.num_replicas_in_sync, strategy.cluster_resolver
        has_others = count > 1 and count != len(strategy.extended.worker_devices)
        name = f"{resolver.task_type}:{resolver.task_id}" if has_others and resolver else None
        return Distribution(count, has_others, name)
    if backend == "jax":
        import jax

        count = 1
        if distribution := keras.distribution.distribution():
            mesh = distribution.device_mesh
            count = dict(zip(mesh.axis_names, mesh.shape, strict=True)).get(distribution.batch_dim_name, 1)
        has_others = jax.process_count() > 1
        return Distribution(count, has_others, f"worker:{jax.process_index()}" if has_others else None)
    if backend == "torch":
        from torch import distributed

        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            return Distribution(distributed.get_world_size(), True, f"worker:{distributed.get_rank()}")
    return Distribution()


def read_example_count(model: Any) -> int | None:
    """The sum of batch sizes in the loss's running mean, if there is one and float32 still holds it."""
    counter = getattr(getattr(model, "_loss_tracker", None), "count", None)
    count = None if counter is None else int(counter.numpy())
    return count if count is not None and count < 2**24 else None


def read_iteration_count(model: Any) -> int:
    """The batches that the optimizer has seen. Its public count leaves out those that only accumulate."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    counter = getattr(optimizer, "_iterations", getattr(optimizer, "iterations", None))
    return 0 if counter is None else int(counter.numpy())
