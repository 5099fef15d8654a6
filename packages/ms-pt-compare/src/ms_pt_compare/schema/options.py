"""What the user asked for, as plain data that a worker can be sent."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

PRECISIONS = ("float16", "bfloat16")
INIT_MODES = ("random", "ones", "keep")
DEFAULT_TIMEOUT = 300.0
DEFAULT_STEP_COUNT = 5


@dataclass
class Options:
    """Each field is a keyword argument of `compare`."""

    ms_args: str | None = None
    pt_args: str | None = None
    input_dtype: Any = None
    call_args: str | None = None
    outputs: list[str] | None = None
    seed: int = 0
    init: str = "random"
    rtol: float | None = None
    atol: float = 0.0
    eval_only: bool = False
    train: bool = False
    steps: int = DEFAULT_STEP_COUNT
    graph: bool = False
    no_emulation: bool = False
    precision: str | None = None
    pt_weights: str | None = None
    pt_weights_key: str | None = None
    ms_weights: str | None = None
    save_ms_weights: str | None = None
    fix: bool = False
    overwrite: bool = False
    reference: str | None = None
    scripts: bool = False
    dump: bool = False
    device_target: str = "auto"
    device: int | None = None
    pt_device: str | None = None
    ms_python: str | None = None
    pt_python: str | None = None
    timeout: float = DEFAULT_TIMEOUT


@dataclass
class Request:
    """A comparison or a recording: the options, and what the API derives from its other arguments."""

    options: Options
    ms_net: str | None = None
    """As the user wrote it; None for a model that is already built."""
    pt_net: str | None = None
    input_shape: Any = None
    input_files: list[str] = field(default_factory=list)
    input_template: str | None = None
    """How the arrays of `input_files` are nested in the call's arguments, unless they are all positional."""
    pairing: dict[str, Any] = field(default_factory=dict)
    run_directory: str | None = None
    output_path: str | None = None
    """The requested recording or checkpoint. A worker writes to one of the next two instead."""
    recording_descriptor: int | None = None
    staged_checkpoint_path: str | None = None
    reloads_reference: bool = False
    """For warm workers: whether the reference must be built again."""


@dataclass
class BuiltModel:
    """A model in the caller's process, with its loss and optimizer if the caller passed them."""

    net: Any = None
    training_components: dict[str, Any] = field(default_factory=dict)
