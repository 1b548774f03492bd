"""The tiny LLaVA checkpoints, taken apart as the original code and gpt-fast would save them."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file

from tests.checkpoint.folders import copy_of, edit_json, read_json, save_shards, tensors_of
from tests.support.checkpoints import tiny_checkpoint


def part(family, prefix, new_prefix=""):
    tensors = tensors_of(family).items()
    names = ((re.sub(f"^{prefix}", new_prefix, name), name, tensor) for name, tensor in tensors)
    return {new: tensor for new, name, tensor in names if re.match(prefix, name)}


def tower_tensors(family, prefix):
    return part(family, r"vision_tower\.(vision_model\.)?", prefix + "vision_model.")


def projector_tensors(family, prefix="model."):
    return (
        part(family, r"multi_modal_projector\.linear_1", f"{prefix}mm_projector.0")
        | part(family, r"multi_modal_projector\.linear_2", f"{prefix}mm_projector.2")
        | part(family, "image_newline", f"{prefix}image_newline")
    )


def save_tower(family, root):
    """A whole CLIP model, of which the tower is one half."""
    folder, whole = root / "clip", tiny_checkpoint(family)
    folder.mkdir()
    vision = read_json(whole / "config.json")["vision_config"]
    edit_json(folder / "config.json", model_type="clip", vision_config=vision)
    edit_json(folder / "preprocessor_config.json", feature_extractor_type="CLIPFeatureExtractor", size=56)
    torch.save(tower_tensors(family, "") | {"logit_scale": torch.ones(())}, folder / "pytorch_model.bin")
    return folder


def save_llm(family, root):
    folder = copy_of(family, root)
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json")["text_config"]))
    (folder / "preprocessor_config.json").unlink()
    (folder / "processor_config.json").unlink()
    save_file(part(family, r"language_model\."), folder / "model.safetensors")
    return folder


def flat_settings(family, tower):
    settings = {
        "mm_vision_tower": str(tower),
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
    }
    if family == "llava":
        return settings | {"model_type": "llava", "image_aspect_ratio": "square"}
    return settings | {
        "model_type": "llava_mistral",
        "image_aspect_ratio": "anyres",
        "mm_patch_merge_type": "spatial_unpad",
        "image_grid_pinpoints": read_json(tiny_checkpoint(family) / "config.json")["image_grid_pinpoints"],
    }


def save_original(family, root):
    """Version 1.6 trains its tower and stores it, so the one that its config names needs no weights."""
    folder, tower = save_llm(family, root), save_tower(family, root)
    edit_json(folder / "config.json", **flat_settings(family, tower))
    tensors = part(family, r"language_model\.") | projector_tensors(family)
    if family == "llava_next":
        tensors |= tower_tensors(family, "model.vision_tower.vision_tower.")
        (tower / "pytorch_model.bin").unlink()
    save_shards(tensors, folder)
    return folder


def drop_image_token(folder):
    """Leaves a tokenizer that fills the embeddings, so that the next token added lies beyond them."""
    tokenizer = read_json(folder / "tokenizer.json")
    added = tokenizer["added_tokens"]
    for token in added:
        token["content"] = token["content"].replace("<image>", "<unused>")
    size = read_json(folder / "config.json")["vocab_size"]
    added += [added[0] | {"id": at, "content": f"<spare{at}>"} for at in range(added[-1]["id"] + 1, size)]
    edit_json(folder / "tokenizer.json", added_tokens=added)


def convert_to_gpt_fast(folder, family):
    config, tensors = read_json(folder / "config.json"), part(family, r"language_model\.")
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    pairs = torch.arange(head_dim).view(2, -1).T.flatten()  # 0, half, 1, half + 1, ...
    for layer in range(config["num_hidden_layers"]):
        q, k, v = (tensors.pop(f"model.layers.{layer}.self_attn.{name}_proj.weight") for name in "qkv")
        q, k = (torch.cat([head[pairs] for head in matrix.split(head_dim)]) for matrix in (q, k))
        tensors[f"layers.{layer}.attention.wqkv.weight"] = torch.cat((q, k, v))
    for old, new in {
        "model.": "",
        "embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "self_attn.o_proj": "attention.wo",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.down_proj": "feed_forward.w2",
        "mlp.up_proj": "feed_forward.w3",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
    }.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    shutil.move(folder / "model.safetensors", folder.parent)
    torch.save(tensors, folder / "model.pth")
