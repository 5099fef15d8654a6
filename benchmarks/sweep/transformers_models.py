"""Tiny configurations of transformers' base models, and inputs that they may accept."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tierkit.models.inputs import generate_inputs, parse_inputs

IMAGE_SIZE, IMAGE_TOKEN_ID = 64, 500
IMAGE_TOKEN_COUNTS = (256, 64, 25, 17, 16, 9, 4, 2, 1)  # some models accept too few tokens, and none too many
TINY_SETTINGS = {
    (
        "hidden_size d_model n_embd embed_dim embedding_size dim emb_dim word_embed_proj_dim true_hidden_size"
    ): 32,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim dff": 64,
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp ffn_hidden_size": 16,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": 2,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts num_local_experts n_routed_experts": 4,
    "encoder_hidden_size projection_size out_hidden_size attention_hidden_size": 32,
    "num_experts_per_tok": 2,
    "head_dim d_kv": 8,
    "rotary_dim mamba_d_state state_size mamba_chunk_size chunk_size": 4,
    "n_group topk_group first_k_dense_replace": 1,
}


def list_names() -> list[str]:
    import mindone.transformers
    import transformers

    names = sorted(set(dir(mindone.transformers)) & set(dir(transformers)))
    excluded_words = ("PreTrained", "Pretrained", "Auto")
    return [name for name in names if name.endswith("Model") and not any(w in name for w in excluded_words)]


def create_config(name: str) -> Any:
    import transformers

    model_type = getattr(transformers, name)
    annotation = inspect.signature(model_type).parameters["config"].annotation
    is_config = isinstance(annotation, type) and issubclass(annotation, transformers.PretrainedConfig)
    is_specific = is_config and annotation is not transformers.PretrainedConfig
    return _shrink_config((annotation if is_specific else model_type.config_class)())


def _shrink_config(config: Any) -> Any:
    import transformers

    sizes = {name: value for names, value in TINY_SETTINGS.items() for name in names.split()}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            _shrink_config(value)
        elif type(value) is int and name in sizes and not hasattr(config, "depths"):
            setattr(config, name, sizes[name])
        elif value is None and name == "rope_scaling" and re.search("VL|4v|Omni", type(config).__name__):
            config.rope_scaling = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        elif value is None and name in ("head_dim", "num_key_value_heads"):
            setattr(config, name, sizes[name])
        elif name == "layer_types" and value and "attention" in value[0]:
            config.layer_types = value[:2]
        elif name == "image_size" and type(value) is int and not hasattr(config, "window_size"):
            config.image_size = IMAGE_SIZE
        elif name == "vocab_size" and type(value) is int:
            config.vocab_size = min(value, 512)
        elif name in ("image_token_id", "image_token_index"):
            setattr(config, name, IMAGE_TOKEN_ID)
        elif name == "vision_start_token_id":
            config.vision_start_token_id = IMAGE_TOKEN_ID - 1
        elif name.endswith("token_id") and type(value) is int and value >= 512:
            setattr(config, name, 3)
    config._attn_implementation = "eager"
    return config


def generate_arguments(model: Any) -> Iterator[dict[str, Any]]:
    """Candidates for the input arguments of `compare`, first those that reach more of the model."""
    parameters, config = inspect.signature(model.forward).parameters, model.config
    size = getattr(getattr(config, "vision_config", config), "image_size", IMAGE_SIZE)
    image = "3,{},{}".format(*(size, size) if isinstance(size, int) else size)
    mel_count, frame_count = getattr(config, "num_mel_bins", 80), getattr(config, "num_frames", 1)
    is_text = "input_ids" in parameters
    has_cross_attention = getattr(config, "is_decoder", False) or "query_embeds" in parameters
    options = {
        "input_ids": ["2,8"],
        "attention_mask": ["2,8", None] if is_text else [None],
        "query_embeds": ["2,4,32"],
        "decoder_input_ids": ["2,5"],
        "pixel_values": [f"2,{image}", f"2,{frame_count},{image}", None],
        "input_values": ["2,2000", "2,1,2000", None],
        "input_features": [
            f"2,{mel_count},{2 * getattr(config, 'max_source_positions', 20)}",
            "2,40,160",
            None,
        ],
        "encoder_hidden_states": ["2,5,32", None] if has_cross_attention else [None],
    }
    if "image_grid_thw" in parameters:
        yield {"inputs": _create_patch_grid(config.vision_config)}
    names = [name for name in options if name in parameters]
    for shapes in itertools.product(*(options[name] for name in names)):
        text = ", ".join(f"{name}=[{shape}]" for name, shape in zip(names, shapes, strict=True) if shape)
        if is_text and "pixel_values" in text and getattr(config, "image_token_id", None) == IMAGE_TOKEN_ID:
            yield from ({"inputs": _insert_image_tokens(text, count)} for count in IMAGE_TOKEN_COUNTS)
        elif text:
            yield {"input_shape": text}


def create_arrays(shapes: str) -> dict[str, Any]:
    specs = parse_inputs(shapes)
    return dict(zip((spec.name for spec in specs), generate_inputs(specs, int_limit=20), strict=True))


def _insert_image_tokens(shapes: str, count: int) -> dict[str, Any]:
    """The model replaces each such token by one of the image's features."""
    arrays = create_arrays(shapes)
    ids = np.insert(arrays["input_ids"], [1] * count, IMAGE_TOKEN_ID, axis=1)
    return (
        arrays
        | {"input_ids": ids}
        | ({"attention_mask": np.ones_like(ids)} if "attention_mask" in arrays else {})
    )


def _create_patch_grid(config: Any) -> dict[str, Any]:
    """Two images of 4x4 flattened patches, which are merged into four tokens each."""
    patch_size = 3 * config.temporal_patch_size * config.patch_size**2
    arrays = _insert_image_tokens(f"input_ids=[2,8], pixel_values=[32,{patch_size}]", 4)
    arrays["input_ids"][:, 0] = IMAGE_TOKEN_ID - 1
    return arrays | {"image_grid_thw": np.array([[1, 4, 4]] * 2)}
