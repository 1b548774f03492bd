"""Speech models at their true shapes. The config is in the original layout."""

from fastlook._bench.presets import Preset

SPEECH_TEXT = (
    "Describe this picture in detail and say where it is. Now list the main colors that you can see."
)

SPEECH_PRESETS = {
    "higgs-audio-3b": Preset(
        config={
            "model_type": "higgs_audio",
            "audio_num_codebooks": 8,
            "audio_codebook_size": 1024,
            "text_config": {
                "vocab_size": 128256,
                "hidden_size": 3072,
                "intermediate_size": 8192,
                "num_hidden_layers": 28,
                "num_attention_heads": 24,
                "num_key_value_heads": 8,
                "head_dim": 128,
                "max_position_embeddings": 131072,
                "rms_norm_eps": 1e-5,
                "rope_theta": 5e5,
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 32.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": 8192,
                },
            },
        },
        image_config={},
        processor_config={"processor_class": "HiggsAudioV2Processor"},
        template="",
        special_tokens={
            "<|begin_of_text|>": 128000,
            "<|end_of_text|>": 128001,
            "<|start_header_id|>": 128006,
            "<|end_header_id|>": 128007,
            "<|eot_id|>": 128009,
            "<|audio_eos|>": 128012,
            "<|audio_out_bos|>": 128013,
            "<|reserved_special_token_6|>": 128014,
            "<|AUDIO_OUT|>": 128016,
            "<|scene_desc_start|>": 128018,
            "<|scene_desc_end|>": 128019,
        },
        token_roles={"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
    )
}
