"""The random sites of one run in training mode, in either framework.

Built-in dropout is read from its arguments. Any other layer without weights is measured by running it alone.
"""

import functools
import linecache
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ms_pt_compare.layers.registry import get_family
from ms_pt_compare.numerics import tolerances
from ms_pt_compare.numerics.sampling import Array
from ms_pt_compare.schema.scenario import RandomSite
from ms_pt_compare.schema.trace import IDENTITY, Layer, Settings, Shape, is_within
from tierkit.models.source_locations import find_running_location

RunLayer = Callable[[str, Callable[[Any], Any], Array, bool], Array]
"""Gets a layer's path, a function that calls the layer, the input, and whether to use training mode."""
_SCREENING_BATCH, _MEASURED_BATCH, _AXIS_SIZE = 64, 1 << 14, 2
_MAX_FACTOR_SPREAD = 1e-4  # below it the kept values have one factor


class RandomSiteRecorder:
    def __init__(self, layers: dict[str, Layer], tensor_type: type):
        self.called_paths: set[str] = set()
        self._layers, self._tensor_type = layers, tensor_type
        self._sites: list[RandomSite] = []
        self._stack = [""]
        self._replays: list[tuple[Layer, Shape, Callable[[Any], Any]]] = []
        # The layers that contain a weight, or a layer that computes something.
        self._computing_paths = {
            path
            for layer in layers.values()
            if layer.weights or not (layer.is_custom or layer.kind == IDENTITY or _is_dropout(layer))
            for path in _list_enclosing_paths(layer.path)
        }

    @property
    def running_path(self) -> str:
        return self._stack[-1]

    def add_dropout(self, rate: float, mask: str = "element", layer: Layer | None = None) -> None:
        if rate and (layer or self._layers[self.running_path].is_custom):
            source = (layer.definition_source if layer else None) or find_running_location()
            path, scale = layer.path if layer else self.running_path, 1 / (1 - rate) if rate < 1 else 0
            self._sites.append(RandomSite(path, rate, mask, scale, source, is_layer=bool(layer)))

    def handle_call(
        self, layer: Layer, read_settings: Callable[[], Settings], call: Any, args: Any, kwargs: Any
    ) -> Any:
        self.called_paths.add(layer.path)
        if _is_dropout(layer) and args:
            self.add_dropout(read_settings()["p"], "element" if layer.kind == "dropout" else "channel", layer)
            return args[0]
        if get_family(layer.kind) == "attention":
            self.add_dropout(read_settings().get("dropout", 0), layer=layer)
        self._stack.append(layer.path)
        try:
            result = call(*args, **kwargs)
        finally:
            self._stack.pop()
        are_tensors = args and all(isinstance(item, self._tensor_type) for item in (args[0], result))
        if layer.path not in self._computing_paths and are_tensors and args[0].shape == result.shape:
            replay = functools.partial(_call_with_input, call, args[1:], kwargs)
            self._replays.append((layer, tuple(result.shape), replay))
        return result

    def list_sites(self, run_layer: RunLayer) -> list[RandomSite]:
        """Call it after the run, when nothing is stubbed any more."""
        measured: dict[str, RandomSite | None] = {}
        sites = self._sites
        for layer, shape, replay in self._replays:  # inner layers first
            if layer.path not in measured and shape:
                site = _measure_layer(layer, len(shape), functools.partial(run_layer, layer.path, replay))
                inner_sites = [other for other in sites if is_within(other.path, layer.path)]
                measured[layer.path] = None if site is None or _is_explained(site, inner_sites) else site
                if measured[layer.path]:
                    sites = [other for other in sites if other not in inner_sites]
            sites += filter(None, [measured.get(layer.path)])
        return sites


def depends_on_mode(layers: dict[str, Layer]) -> bool:
    """Only code that reads the mode, or a layer that does, can be random in training alone."""
    files = {file for layer in layers.values() for file in layer.files}
    lines = (line for file in files for line in linecache.getlines(file) or ["training"])
    return any(get_family(layer.kind) in ("dropout", "attention") for layer in layers.values()) or any(
        "train" in line or "phase" in line for line in lines
    )


def _is_explained(site: RandomSite, inner_sites: list[RandomSite]) -> bool:
    """Whether a layer only passes its input to other random layers."""
    scales = {other.path: other.scale for other in inner_sites if other.is_layer}
    has_same_mask = any(other.mask == site.mask for other in inner_sites)
    return has_same_mask and math.isclose(math.prod(scales.values()), site.scale, rel_tol=_MAX_FACTOR_SPREAD)


def _is_dropout(layer: Layer) -> bool:
    return get_family(layer.kind) == "dropout"


def _list_enclosing_paths(path: str) -> list[str]:
    names = path.split(".")
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def _call_with_input(call: Any, other_args: Any, kwargs: Any, tensor: Any) -> Any:
    return call(tensor, *other_args, **kwargs)


def _measure_layer(layer: Layer, rank: int, run: Callable[[Array, bool], Array]) -> RandomSite | None:
    """None for a layer that is the same in both modes, or that does not run alone."""
    try:
        for batch_size in (_SCREENING_BATCH, _MEASURED_BATCH):
            ones = np.ones((batch_size, *(_AXIS_SIZE,) * (rank - 1)), np.float32)
            eval_output, training_output = run(ones, False), run(ones, True)
            if np.array_equal(eval_output, training_output, equal_nan=True) or not eval_output.all():
                return None
    except Exception:
        return None
    factors = training_output / eval_output
    is_dropped = factors == 0
    kept = factors[~is_dropped].astype(np.float64) if not is_dropped.all() else np.zeros(1)
    axes = [axis for axis in range(rank) if np.diff(factors, axis=axis).any()]
    names = {(0,): "sample", (0, 1): "channel", tuple(range(rank)): "element"}
    mask = "sample" if axes == [0] and rank > 1 else names.get(tuple(axes), f"slice along axes {axes}")
    site = RandomSite(
        layer.path,
        float(is_dropped.mean()),
        mask,
        float(kept.mean()),
        layer.definition_source or layer.return_source,
        is_layer=True,
        standard_error=0.5 / math.sqrt(_MEASURED_BATCH),
        spread=float(kept.std()),
    )
    # A layer that rescales correctly shows its exact rate in its factor.
    exact_rate = round(1 - 1 / site.scale, 6) if site.scale > 1 else math.inf
    max_deviation = tolerances.DROPOUT_RATE_STANDARD_ERRORS * site.standard_error
    if site.spread < _MAX_FACTOR_SPREAD and abs(exact_rate - site.rate) < max_deviation:
        return replace(site, rate=exact_rate, standard_error=0, spread=0)
    return site
