"""Construction of the target backend."""

from collections.abc import Iterator
from contextlib import contextmanager

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_pt_compare.backends.common.introspection import DefinitionSources, record_definition_sources
from ms_pt_compare.backends.common.loading import build_model
from ms_pt_compare.backends.mindspore.checkpoints import MindSporeCheckpoints
from ms_pt_compare.backends.mindspore.emulation.patching import Emulator, get_emulator
from ms_pt_compare.backends.mindspore.layer_factory import MindSporeLayerFactory, use_fast_initializers
from ms_pt_compare.backends.mindspore.model import MindSporeModel
from ms_pt_compare.backends.mindspore.runner import MindSporeRunner
from ms_pt_compare.backends.mindspore.tensors import MindSporeTensors
from ms_pt_compare.backends.mindspore.training import MindSporeTrainer
from ms_pt_compare.protocols.backend import TargetBackend
from ms_pt_compare.schema.options import BuiltModel, Request
from tierkit.errors import InputError
from tierkit.mindspore_setup import use_execution_mode
from tierkit.mindspore_support.private_api import (
    disable_operator_threads,
    require_private_names,
    use_synchronous_operators,
)
from tierkit.models.loading import parse_net


@contextmanager
def open_backend(request: Request, built: BuiltModel) -> Iterator[TargetBackend]:
    """Build the model that the request names, or else use `built`, whose state the caller restores."""
    emulator = get_emulator()
    emulator.reset_usage()
    with emulator.set_enabled(not request.options.no_emulation and ms.get_context("device_target") == "CPU"):
        backend = _create_backend(request, built, emulator)
        with use_execution_mode("pynative"), use_synchronous_operators():
            yield backend


def _create_backend(request: Request, built: BuiltModel, emulator: Emulator) -> TargetBackend:
    sources = DefinitionSources()

    def build_named_model() -> BuiltModel:
        return build_model(parse_net(str(request.ms_net), request.options.ms_args), request.output_path)

    if request.ms_net:
        require_private_names("compare")
        np.random.seed(request.options.seed)
        ms.set_context(mode=ms.PYNATIVE_MODE)  # an earlier version of the file may have changed it
        with record_definition_sources(nn.Cell, sources), use_fast_initializers():
            built = build_named_model()
        disable_operator_threads()
        for parameter in built.net.get_parameters() if isinstance(built.net, nn.Cell) else ():
            if parameter.dtype == ms.bfloat16:  # as the reference's are
                parameter.set_dtype(ms.float32)
    if not isinstance(built.net, nn.Cell):
        raise InputError(
            f"the MindSpore net is a {type(built.net).__name__}, "
            "not a mindspore.nn.Cell; are the two swapped?"
        )
    build_net = (lambda: build_named_model().net) if request.ms_net else None
    model, tensors = MindSporeModel(built, sources, build_net, request.options.outputs), MindSporeTensors()
    model.set_training(False)
    emulator.wrap_attributes(model.cells.values())
    runner = MindSporeRunner(model, tensors, emulator)
    trainer = MindSporeTrainer(model, tensors, runner)
    return TargetBackend(
        model, tensors, runner, MindSporeLayerFactory(), trainer, MindSporeCheckpoints(model)
    )
