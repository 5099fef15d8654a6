"""Layers that are made of dense matrices: linear, embedding, attention and recurrent layers."""

from ms_pt_compare.layers.kind import AFFINE_PARAMETERS, HAS_BIAS, LayerKind
from ms_pt_compare.schema.trace import Settings, Shape
from tierkit.models.weights import WeightRole


class _Linear(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        weight_shape = arguments["weight"]
        return {
            "in_features": weight_shape[-1],
            "out_features": weight_shape[0],
            "bias": arguments["bias"] is not None,
        }


class _Embedding(LayerKind):
    def normalize_settings(self, arguments: Settings, rank: int, input_shape: Shape) -> Settings:
        (row_count, width, *_), padding_index = arguments["weight"], arguments["padding_idx"]
        return {
            "num_embeddings": row_count,
            "embedding_dim": width,
            "padding_idx": None if padding_index is None else padding_index % row_count,
            "max_norm": arguments["max_norm"],
        }

    def translate_settings(self, settings: Settings) -> Settings | None:
        return settings if settings.pop("max_norm") is None else None


_ATTENTION = {
    **{"embed_dim": None, "num_heads": None, "dropout": 0, "add_zero_attn": False},
    **{"kdim": None, "vdim": None, "batch_first": False},
}
_SIZES = {"input_size": None, "hidden_size": None}
_CELL = {**_SIZES, "bias": True}
_RECURRENT = {
    **_SIZES,
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0,
    "bidirectional": False,
}
KINDS = {
    "linear": _Linear(
        "linear",
        "Dense",
        AFFINE_PARAMETERS,
        {**HAS_BIAS, "in_features": "in_channels", "out_features": "out_channels"},
    ),
    "embedding": _Embedding(
        "embedding",
        "Embedding",
        {"weight": None, "padding_idx": None, "max_norm": None},
        {"num_embeddings": "vocab_size", "embedding_dim": "embedding_size"},
        WeightRole.EMBEDDING,
    ),
    "multiheadattention": LayerKind("attention", "MultiheadAttention", _ATTENTION),
    "lstm": LayerKind("recurrent", "LSTM", _RECURRENT, HAS_BIAS),
    "gru": LayerKind("recurrent", "GRU", _RECURRENT, HAS_BIAS),
    "rnn": LayerKind("recurrent", "RNN", {**_RECURRENT, "nonlinearity": "tanh"}, HAS_BIAS),
    "lstmcell": LayerKind("recurrent", "LSTMCell", _CELL, HAS_BIAS),
    "grucell": LayerKind("recurrent", "GRUCell", _CELL, HAS_BIAS),
    "rnncell": LayerKind("recurrent", "RNNCell", {**_CELL, "nonlinearity": "tanh"}, HAS_BIAS),
}
