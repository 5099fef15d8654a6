"""The reference's random sites."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ms_pt_compare.backends.common.random_sites import RandomSiteRecorder, depends_on_mode
from ms_pt_compare.backends.pytorch.layer_settings import read_module_settings
from ms_pt_compare.backends.pytorch.model import TorchModel
from ms_pt_compare.backends.pytorch.tensors import to_array
from ms_pt_compare.layers.registry import get_family, parse_kind
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.scenario import RandomSite
from ms_pt_compare.schema.trace import Layer, is_within
from tierkit.models.inputs import ModelInputs

ATTENTION_DROPOUT_INDEX = 4  # of dropout_p in scaled_dot_product_attention
_RANDOM_FUNCTIONS = {"rand", "randn", "rand_like", "randn_like", "bernoulli", "uniform", "normal", "randint"}


@dataclass(frozen=True)
class RandomSiteRun:
    sites: list[RandomSite]
    inline_paths: list[str]
    """The layers whose code draws random numbers that are not one of `sites`."""
    called_paths: set[str]


class _FunctionRecorder(TorchFunctionMode):
    def __init__(self, recorder: RandomSiteRecorder):
        super().__init__()
        self.drawing_paths: set[str] = set()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        kind = parse_kind(name)[0]
        if get_family(kind) == "dropout":
            arguments = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            if arguments.get("training", arguments.get("train", True)):
                self._recorder.add_dropout(arguments["p"], "element" if kind == "dropout" else "channel")
            return arguments["input"]
        if name == "scaled_dot_product_attention":
            rates = args[ATTENTION_DROPOUT_INDEX:] or [kwargs.get("dropout_p", 0)]
            self._recorder.add_dropout(rates[0])
        elif name in _RANDOM_FUNCTIONS:
            self.drawing_paths.add(self._recorder.running_path)
        return function(*args, **kwargs)


def find_random_sites(model: TorchModel, inputs: ModelInputs, seed: int) -> RandomSiteRun:
    """Built-in layers stay in eval mode, so that batch normalization accepts a single sample."""
    if not depends_on_mode(model.layers):
        return RandomSiteRun([], [], set())
    recorder = RandomSiteRecorder(model.layers, torch.Tensor)
    functions = _FunctionRecorder(recorder)

    def handle_call(call: Any, module: nn.Module, layer: Layer, args: Any, kwargs: Any) -> Any:
        return recorder.handle_call(
            layer, functools.partial(read_module_settings, module), call, args, kwargs
        )

    def run_layer(path: str, replay: Callable[[Any], Any], array: Array, is_training: bool) -> Array:
        model.modules[path].train(is_training)
        return to_array(replay(torch.tensor(array, device=model.device)))

    with model.enter_execution_context(inputs), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for path, layer in model.layers.items():
            model.modules[path].training = layer.is_custom
        with model.intercept_calls(handle_call), functions:
            inputs.call_model(model.net, model.create_inputs(inputs))
        sites = recorder.list_sites(run_layer)
    measured_paths = {site.path for site in sites if site.is_layer}
    explained_paths = {
        path
        for path, other in itertools.product(functions.drawing_paths, measured_paths)
        if is_within(path, other)
    }
    return RandomSiteRun(sites, sorted(functions.drawing_paths - explained_paths), recorder.called_paths)
