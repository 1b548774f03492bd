"""The config of Higgs Audio v2 as its makers first published it, in transformers' terms."""

from typing import Any

from fastlook._errors import LoadError

# The original code has these variants too. The published model uses none, and transformers has none.
_PLAIN = {
    "audio_decoder_proj_num_layers": 0,
    "audio_embed_avg": False,
    "use_audio_out_embed_projector": False,
    "use_audio_out_self_attention": False,
    "use_delay_pattern": True,
    "use_rq_transformer": False,
}
_TEXT_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "mlp_bias", "rms_norm_eps"),
    *("max_position_embeddings", "bos_token_id", "eos_token_id"),
)
_RENAMED = {
    "audio_num_codebooks": "num_codebooks",
    "audio_out_token_idx": "audio_token_id",
    "audio_out_bos_token_id": "audio_bos_token_id",
    "audio_stream_bos_id": "audio_stream_bos_id",
    "audio_stream_eos_id": "audio_stream_eos_id",
    "pad_token_id": "pad_token_id",
    "quantization_config": "quantization_config",
    "torch_dtype": "dtype",
    "transformers_version": "transformers_version",
}


def converted_config(raw: dict[str, Any], name: str) -> dict[str, Any]:
    """Any other model's config comes back as it is."""
    if raw.get("model_type") != "higgs_audio":
        return raw
    try:
        text = raw["text_config"]
        expected = _PLAIN | {"audio_dual_ffn_layers": list(range(text["num_hidden_layers"]))}
        rotary = {
            "rope_type": "default",
            "rope_theta": text["rope_theta"],
            **(text.get("rope_scaling") or {}),
        }
        codebook_size = raw["audio_codebook_size"] + 2  # and the codes that begin and end a stream
    except (KeyError, TypeError) as error:
        raise LoadError(f"config.json of {name} is not a whole Higgs Audio config: {error!r}.") from error
    for key, value in expected.items():
        if raw.get(key, value) != value:
            raise LoadError(f"{name} sets {key}={raw[key]!r}. fastlook runs Higgs Audio with {value!r}.")
    return {
        "model_type": "higgs_audio_v2",
        "rope_parameters": rotary,
        "codebook_size": codebook_size,
        **{key: text[key] for key in _TEXT_KEYS if key in text},
        **{new: raw[old] for old, new in _RENAMED.items() if old in raw},
    }
