"""Tiny configurations of diffusers' models: the constructor's arguments, and the input shapes."""

from typing import Any

_UNET = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_CONDITIONAL = _UNET | {
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "cross_attention_dim": 12,
    "attention_head_dim": 2,
}
_AUTOENCODER = _UNET | {
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
}
_TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 2}
_TEXT = "timestep=[2], encoder_hidden_states=[2,5,12]"
_IMAGE_AND_TEXT = f"hidden_states=[2,4,8,8], {_TEXT}"

MODELS: dict[str, tuple[dict[str, Any], str]] = {
    "UNet2DModel": (
        _UNET
        | {
            "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
            "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        },
        "sample=[2,3,8,8], timestep=[2]",
    ),
    "UNet2DConditionModel": (
        _CONDITIONAL | {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D")},
        f"sample=[2,4,8,8], {_TEXT}",
    ),
    "UNet3DConditionModel": (
        _CONDITIONAL
        | {
            "down_block_types": ("CrossAttnDownBlock3D", "DownBlock3D"),
            "up_block_types": ("UpBlock3D", "CrossAttnUpBlock3D"),
        },
        f"sample=[2,4,3,8,8], {_TEXT}",
    ),
    "UNet1DModel": (
        {"block_out_channels": (32, 32, 64), "extra_in_channels": 16},
        "sample=[2,2,32], timestep=[2]",
    ),
    "ControlNetModel": (
        _CONDITIONAL | {"conditioning_embedding_out_channels": (4, 8)},
        f"sample=[2,4,8,8], {_TEXT}, controlnet_cond=[2,3,16,16]",
    ),
    "T2IAdapter": ({"channels": [8, 16], "num_res_blocks": 1, "downscale_factor": 2}, "x=[2,3,8,8]"),
    "AutoencoderKL": (_AUTOENCODER, "sample=[2,3,8,8]"),
    "VQModel": (_AUTOENCODER | {"num_vq_embeddings": 16}, "sample=[2,3,8,8]"),
    "AutoencoderKLWan": (
        {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1},
        "sample=[1,3,5,16,16]",
    ),
    "AutoencoderKLCogVideoX": (
        _UNET | {"block_out_channels": (8, 8, 8, 8), "latent_channels": 4},
        "sample=[1,3,5,16,16]",
    ),
    "AutoencoderOobleck": (
        {
            "encoder_hidden_size": 8,
            "decoder_channels": 8,
            "decoder_input_channels": 4,
            "downsampling_ratios": [2, 4],
            "channel_multiples": [1, 2],
        },
        "sample=[2,2,32]",
    ),
    "Transformer2DModel": (
        _TRANSFORMER | {"norm_num_groups": 2, "cross_attention_dim": 12},
        "hidden_states=[2,4,8,8], encoder_hidden_states=[2,5,12]",
    ),
    "DiTTransformer2DModel": (
        _TRANSFORMER | {"sample_size": 8},
        "hidden_states=[2,4,8,8], timestep=[2], class_labels=[2]",
    ),
    "PixArtTransformer2DModel": (
        _TRANSFORMER | {"sample_size": 8, "cross_attention_dim": 16, "caption_channels": 12},
        _IMAGE_AND_TEXT,
    ),
    "SD3Transformer2DModel": (
        _TRANSFORMER
        | {
            "sample_size": 8,
            "joint_attention_dim": 12,
            "caption_projection_dim": 16,
            "pooled_projection_dim": 6,
            "pos_embed_max_size": 12,
        },
        f"{_IMAGE_AND_TEXT}, pooled_projections=[2,6]",
    ),
    "FluxTransformer2DModel": (
        _TRANSFORMER
        | {
            "num_single_layers": 1,
            "joint_attention_dim": 12,
            "pooled_projection_dim": 6,
            "axes_dims_rope": (2, 2, 4),
        },
        f"hidden_states=[2,9,4], {_TEXT}, pooled_projections=[2,6], img_ids=[9,3], txt_ids=[5,3]",
    ),
    "SanaTransformer2DModel": (
        _TRANSFORMER
        | {
            "num_cross_attention_heads": 2,
            "cross_attention_head_dim": 8,
            "cross_attention_dim": 16,
            "caption_channels": 12,
            "sample_size": 8,
        },
        _IMAGE_AND_TEXT,
    ),
    "AuraFlowTransformer2DModel": (
        {
            "num_attention_heads": 2,
            "attention_head_dim": 8,
            "num_mmdit_layers": 1,
            "num_single_dit_layers": 1,
            "sample_size": 8,
            "joint_attention_dim": 12,
            "caption_projection_dim": 16,
            "pos_embed_max_size": 64,
        },
        _IMAGE_AND_TEXT,
    ),
    "CogVideoXTransformer3DModel": (
        _TRANSFORMER
        | {
            "time_embed_dim": 4,
            "text_embed_dim": 12,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 5,
        },
        f"hidden_states=[2,2,4,8,8], {_TEXT}",
    ),
    "WanTransformer3DModel": (
        _TRANSFORMER | {"attention_head_dim": 12, "text_dim": 12, "ffn_dim": 16, "rope_max_seq_len": 32},
        f"hidden_states=[2,4,2,8,8], {_TEXT}",
    ),
    "PriorTransformer": (
        {
            "num_attention_heads": 2,
            "attention_head_dim": 4,
            "num_layers": 2,
            "embedding_dim": 12,
            "num_embeddings": 5,
        },
        f"hidden_states=[2,12], {_TEXT}, proj_embedding=[2,12]",
    ),
}
