"""Between sound and codes, by transformers' Higgs Audio tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastlook._checkpoint.files import Files, locate
from fastlook._errors import LoadError
from fastlook._speech.audio_files import Sound, import_extra
from fastlook._speech.codebooks import Codebooks

DEFAULT_CODEC = "bosonai/higgs-audio-v2-tokenizer"
_OWN_FOLDER = "audio_tokenizer"
# Long sound is decoded in pieces, to bound memory. The margin is wider than the convolutions reach.
_PIECE_FRAMES, _MARGIN_FRAMES = 500, 32
_WORKING_BYTES_PER_SAMPLE = 2048


def find_codec(files: Files) -> str | Path:
    """A folder inside the checkpoint, or else the codec that its processor names, or else the makers'."""
    if (files.folder / _OWN_FOLDER).is_dir():
        return files.folder / _OWN_FOLDER
    saved = files.json("processor_config.json").get("audio_tokenizer") or files.json(
        "audio_tokenizer_config.json"
    )
    return (isinstance(saved, dict) and saved.get("audio_tokenizer_name_or_path")) or DEFAULT_CODEC


class Codec:
    """Loads onto the host, so that its size is known before the device's memory is planned."""

    def __init__(self, location: str | Path, books: Codebooks) -> None:
        self._resample = import_extra("torchaudio").functional.resample
        self._model = _load(location)
        config = self._model.config
        if config.num_quantizers < books.count or config.codebook_size != books.begin:
            raise LoadError(
                f"The codec {location} has {config.num_quantizers} codebooks of {config.codebook_size}, "
                f"and the model writes {books.count} of {books.begin}. Use the one it was trained with."
            )
        self._books = books
        self.rate: int = config.sample_rate
        self.frame_samples: int = config.hop_length

    @property
    def device_bytes(self) -> int:
        samples = (_PIECE_FRAMES + 2 * _MARGIN_FRAMES) * self.frame_samples
        return self._model.get_memory_footprint() + samples * _WORKING_BYTES_PER_SAMPLE

    def move_to(self, device: torch.device) -> None:
        self._model.to(device)

    @torch.inference_mode()
    def encode(self, sound: Sound) -> np.ndarray:
        """Codes [time, codebooks]."""
        # An odd rate would need a filter bank of gigabytes. Rounding it changes the pitch by under 0.3%.
        rate = round(sound.rate / 25) * 25
        samples = self._resample(torch.from_numpy(sound.samples), rate, self.rate)
        codes = self._model.encode(samples[None, None].to(self._model.device)).audio_codes
        return codes[0, : self._books.count].T.cpu().numpy()

    @torch.inference_mode()
    def decode(self, codes: np.ndarray) -> Sound:
        on_device = torch.from_numpy(codes).T[None].to(self._model.device, torch.long)
        pieces = [np.empty(0, np.float32)]
        for start in range(0, len(codes), _PIECE_FRAMES):
            first = max(start - _MARGIN_FRAMES, 0)
            wide = self._model.decode(on_device[..., first : start + _PIECE_FRAMES + _MARGIN_FRAMES])
            piece = wide.audio_values[0, 0, (start - first) * self.frame_samples :]
            pieces.append(piece[: _PIECE_FRAMES * self.frame_samples].clamp(-1, 1).cpu().numpy())
        return Sound(np.concatenate(pieces), self.rate)


def _load(location: str | Path) -> Any:
    from transformers import HiggsAudioV2TokenizerModel

    remedy = f"Put a copy of {DEFAULT_CODEC}, in transformers' layout, in the checkpoint's {_OWN_FOLDER}/."
    try:
        files = locate(location, needs_tokenizer=False)
        if files.json("config.json").get("model_type") != "higgs_audio_v2_tokenizer":
            raise LoadError(f"{files.name} is not a higgs_audio_v2_tokenizer.")
        file = files.weight_file() or "model.safetensors"
        files.fetch(sorted(set(files.weight_map(file).values())) if file.endswith(".json") else [file])
        model, report = HiggsAudioV2TokenizerModel.from_pretrained(
            files.folder, dtype=torch.float32, local_files_only=True, output_loading_info=True
        )
        if report["missing_keys"]:  # transformers would leave them random
            raise LoadError(f"{files.name} lacks the tensor {min(report['missing_keys'])!r}.")
    except Exception as error:  # transformers raises errors of many types
        raise LoadError(f"The speech codec cannot be loaded: {error} {remedy}") from error
    return model.eval()
