"""transformers' own model and inputs: the peer that is timed, and the source of a preset's saved weights.

`python -m fastlook._bench.reference FOLDER [DEVICE]` adds weights to a preset's folder.
"""

import io
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor
from transformers.initialization import no_init_weights

from fastlook._bench.random_weights import RandomSource
from fastlook._engine.devices import choose_device

_SHARD_BYTES = 2 * 2**30


def unfilled_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with device, no_init_weights():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def random_model(folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    """A preset's model, with the very weights that fastlook draws on that device."""
    model = unfilled_model(folder, device, dtype)
    source = RandomSource(model.config.model_type)
    for name, tensor in stored_tensors(model):
        tensor.copy_(source.tensor(name, tuple(tensor.shape), device, dtype))
    return model


def stored_tensors(model: Any) -> list[tuple[str, Tensor]]:
    """Those that a checkpoint holds."""
    saved = model.state_dict().keys()
    return [
        (name, each) for name, each in (*model.named_parameters(), *model.named_buffers()) if name in saved
    ]


def model_inputs(
    processor: Any, question: str, photo: bytes, device: torch.device, dtype: torch.dtype
) -> Any:
    image = Image.open(io.BytesIO(photo)).convert("RGB")
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    bos = processor.tokenizer.bos_token
    inputs = processor(
        text=[text],
        images=[[image]],
        add_special_tokens=not (bos and text.startswith(bos)),
        return_tensors="pt",
    )
    return inputs.to(device, dtype)


def save_weights(folder: Path, device: torch.device) -> None:
    """The index is written last, so a folder that has one is whole."""
    shard_of: dict[str, str] = {}
    for number, shard in enumerate(_shards(folder, device), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        shard_of |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


def _shards(folder: Path, device: torch.device) -> Iterator[dict[str, Tensor]]:
    model = unfilled_model(folder, torch.device("meta"), torch.bfloat16)
    source = RandomSource(model.config.model_type)
    shard: dict[str, Tensor] = {}
    for name, parameter in stored_tensors(model):
        if sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = source.tensor(name, tuple(parameter.shape), device, torch.bfloat16).cpu()
    yield shard


if __name__ == "__main__":
    save_weights(Path(sys.argv[1]), choose_device(sys.argv[2] if sys.argv[2:] else None))
