"""A small random Higgs Audio checkpoint in both layouts, and transformers' view of it."""

import functools
import json
import shutil
from unittest import mock

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastlook import Limits
from fastlook._checkpoint.loader import open_checkpoint
from fastlook._engine.config import EngineConfig
from fastlook._speech.codebooks import Codebooks
from fastlook._speech.frames import FrameModel
from fastlook._speech.prompt import MARKERS
from tests.support.checkpoints import randomize, scratch_folder
from tests.support.tokens import tiny_tokenizer

BOOKS, BEGIN, END = 8, 64, 65
CODEBOOKS = Codebooks(BOOKS, END + 1, BEGIN, END)
RATE, FRAME_SAMPLES = 24000, 960
AUDIO, DELAY = "<|AUDIO_OUT|>", "<|reserved_special_token_6|>"
TEXT_SHAPES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
}
SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@functools.cache
def tokenizer():
    made = tiny_tokenizer()
    made.add_special_tokens({"additional_special_tokens": [*MARKERS, AUDIO, DELAY]})
    return made


@functools.cache
def oracle():
    token = tokenizer().convert_tokens_to_ids
    config = transformers.HiggsAudioV2Config(
        **TEXT_SHAPES,
        rope_parameters=SCALING | {"rope_theta": 1e4},
        eos_token_id=token("<|eot_id|>"),
        pad_token_id=token("<pad>"),
        num_codebooks=BOOKS,
        codebook_size=END + 1,
        audio_token_id=token(AUDIO),
        audio_bos_token_id=token("<|audio_out_bos|>"),
        audio_delay_token_id=token(DELAY),
        audio_stream_bos_id=BEGIN,
        audio_stream_eos_id=END,
    )
    model = transformers.HiggsAudioV2ForConditionalGeneration(config).eval().requires_grad_(False)
    randomize(model)
    model.model.embed_audio_tokens.embed_audio_tokens.weight.mul_(4)  # to the size of a token's
    model.audio_lm_head.weight[END :: END + 1] *= 0.85  # streams of some tens of frames
    return model


@functools.cache
def codec():
    """The published rates and strides, with few channels."""
    ratios = [8, 5, 4, 2, 3]
    config = transformers.HiggsAudioV2TokenizerConfig(
        target_bandwidths=[1.25],
        codebook_size=BEGIN,
        codebook_dim=8,
        acoustic_model_config={
            "model_type": "dac",
            "encoder_hidden_size": 2,
            "decoder_hidden_size": 64,
            "hidden_size": 16,
            "downsampling_ratios": ratios,
            "upsampling_ratios": ratios,
        },
        semantic_model_config={
            "model_type": "hubert",
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "conv_dim": [8] * 7,
            "num_conv_pos_embeddings": 16,
            "mask_time_prob": 0.0,
        },
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.HiggsAudioV2TokenizerModel(config).eval().requires_grad_(False)
        for name, tensor in model.state_dict().items():
            if name.endswith("codebook.embed"):
                tensor.normal_()
            elif name.endswith("weight") and tensor.ndim > 1:
                tensor.normal_(std=0.6 / tensor[0].numel() ** 0.5)
    return model


@functools.cache
def converted():
    """transformers' layout, with no codec."""
    folder = scratch_folder() / "tiny-higgs"
    transformers.logging.disable_progress_bar()
    oracle().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@functools.cache
def with_codec():
    folder = shutil.copytree(converted(), scratch_folder() / "tiny-higgs")
    codec().save_pretrained(folder / "audio_tokenizer")
    return folder


@functools.cache
def original():
    folder = shutil.copytree(converted(), scratch_folder() / "tiny-higgs")
    tensors = {
        name.replace("model.embed_audio_tokens.embed_audio_tokens", "audio_codebook_embeddings")
        .replace("audio_lm_head", "audio_decoder_proj.audio_lm_head")
        .removeprefix("model."): tensor
        for name, tensor in load_file(converted() / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "higgs_audio",
        "text_config": TEXT_SHAPES | {"rope_theta": 1e4, "rope_scaling": SCALING, "eos_token_id": 2},
        "audio_num_codebooks": BOOKS,
        "audio_codebook_size": BEGIN,
        "audio_stream_bos_id": BEGIN,
        "audio_stream_eos_id": END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def load_generator(checkpoint, **options):
    return FrameModel(EngineConfig(checkpoint, **options), Limits())


def tiny_generator(folder=None, **options):
    return load_generator(
        open_checkpoint(folder or converted()), **{"device": "cpu", "dtype": "float32"} | options
    )


def recording(seconds=0.6, rate=RATE):
    time = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2000 * time * (1 + time)) * np.cos(9 * time)).astype(np.float32)


def oracle_inputs(model, parts):
    """A prompt's parts as transformers takes them."""
    ids = [part if part.ndim == 1 else np.full(len(part), model.config.audio_token_id) for part in parts]
    inputs = {"input_ids": torch.from_numpy(np.concatenate(ids)).long()[None]}
    if frames := [part for part in parts if part.ndim == 2]:
        codes = torch.from_numpy(np.concatenate(frames)).long()[None]
        inputs |= {"audio_input_ids": codes, "audio_input_ids_mask": torch.ones(codes.shape[:2], dtype=bool)}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def oracle_frames(inputs, most=200):
    mask = {"attention_mask": torch.ones_like(inputs["input_ids"])}
    frames = oracle().generate(**dict(inputs) | mask, do_sample=False, max_new_tokens=most)[0]
    return frames[inputs["audio_input_ids"].shape[1] if "audio_input_ids" in inputs else 0 :].numpy()


@torch.no_grad()
def oracle_logits(model, parts, frames):
    """float32 [frames, codebooks * size]: what follows each of `frames` in an answer, from one pass."""
    return (
        model(**oracle_inputs(model, [*parts, np.full((1, BOOKS), model.config.audio_stream_bos_id), frames]))
        .logits[0, -len(frames) :]
        .float()
        .cpu()
    )


def our_logits(generator, parts, frames, draws):
    """The same, through the real steps, with each frame forced on the sampler."""
    sampler, rows = generator._runner.sampler, []

    def forcing(logits, sequences):
        rows.append(logits.flatten().to("cpu", copy=True))
        output = sampler(logits, sequences)
        if len(rows) <= len(frames):
            frame = torch.from_numpy(frames[len(rows) - 1]).to(logits.device)
            sampler._embedding.copy_(sampler._encoder.codes(frame[None]).sum(1))
        return output

    with mock.patch.object(generator._runner, "sampler", forcing):
        generator._start_frames(parts, draws, len(frames) + 2, ignore_end=True).result()
    return torch.stack(rows[1:])


def random_frames(count, seed=0, size=BEGIN):
    return np.random.default_rng(seed).integers(size, size=(count, BOOKS), dtype=np.int32)
