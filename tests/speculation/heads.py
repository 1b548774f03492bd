"""Small draft heads of each kind, in plain PyTorch, beside the folders that hold their weights.

Each takes the model's states and the embeddings of the tokens that follow them, all up to the newest token.
It yields the logits of its greedy drafts.
"""

import copy
import json
import shutil
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.support.checkpoints import randomize, scratch_folder, tiny_checkpoint
from tests.support.oracle import reference_model
from tests.support.recipes import RECIPES
from tests.support.tokens import VOCAB_SIZE

WIDTH = 128
SMALL = {"hidden_size": WIDTH, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"head_dim": 32, "vocab_size": VOCAB_SIZE, "attn_implementation": "sdpa"}


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Head(nn.Module):
    def __init__(self, family):
        super().__init__()
        self.family = family
        self.config = self.target.config

    @property
    def target(self):
        return reference_model(tiny_checkpoint(self.family))

    def embed(self, token):
        return self.target.get_input_embeddings()(token.view(1, 1))

    def save(self, config):
        self.folder = scratch_folder()
        save_file(self.state_dict(), self.folder / "model.safetensors")
        (self.folder / "config.json").write_text(json.dumps(config))
        self.options = {"model": tiny_checkpoint(self.family), "draft": self.folder}
        return self

    def drafts(self, seen, count):
        """For the heads that go a token at a time."""
        states, following, positions = self.inputs(seen), seen.following, seen.positions
        for _ in range(count):
            state = self(states, following, positions)[:, -1:]
            yield (logits := self.logits(state)[0, 0])
            states, following = (
                torch.cat((states, state), 1),
                torch.cat((following, self.embed(logits.argmax())), 1),
            )
            positions = torch.cat((positions, positions[..., -1:] + 1), -1)


class MultiToken(Head):
    def __init__(self, family):
        super().__init__(family)
        body = self.target.model.language_model
        self.layer = copy.deepcopy(next(layer for layer in body.layers if hasattr(layer, "self_attn")))
        self.norms, self.fc = (
            nn.ModuleList(copy.deepcopy(body.norm) for _ in range(3)),
            linear(2 * WIDTH, WIDTH),
        )
        with torch.no_grad():
            self.fc.weight.normal_(0, 1 / 16)
            for norm in self.norms:
                norm.weight += 0.2 * torch.randn(WIDTH)

    def inputs(self, seen):
        return seen.final

    def forward(self, states, following, positions):
        hidden = self.fc(torch.cat((self.norms[0](following), self.norms[1](states)), -1))
        angles = self.target.model.language_model.rotary_emb(hidden, positions)
        return self.norms[2](self.layer(hidden, position_embeddings=angles))

    def logits(self, state):
        return self.target.lm_head(state)

    def save(self):
        folder = shutil.copytree(tiny_checkpoint(self.family), scratch_folder() / "with-head")
        scope, block = "mtp.", "mtp.layers.0."
        names = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"]
        if self.family == "glm_ocr":
            scope = block = "model.language_model.layers.2."
            names = ["enorm", "hnorm", "shared_head.norm", "eh_proj"]
        tensors = {block + name: tensor for name, tensor in self.layer.state_dict().items()}
        tensors |= {
            f"{scope}{name}.weight": x.weight.data
            for name, x in zip(names, (*self.norms, self.fc), strict=True)
        }
        save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
        self.options = {"model": folder, "draft": "mtp"}
        return self


class Eagle3(Head):
    def __init__(self, family):
        super().__init__(family)
        self.own = transformers.LlamaConfig(**SMALL)
        self.midlayer, self.norm = llama.LlamaDecoderLayer(self.own, 0), llama.LlamaRMSNorm(WIDTH)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(WIDTH)
        for name, rows in {"q_proj": 128, "k_proj": 64, "v_proj": 64}.items():
            setattr(self.midlayer.self_attn, name, linear(2 * WIDTH, rows))
        self.fc, self.lm_head = linear(3 * WIDTH, WIDTH), linear(WIDTH, 96)
        self.register_buffer("d2t", 2 * torch.arange(96))
        randomize(self)

    def inputs(self, seen):
        return self.fc(torch.cat([seen.inputs[layer] for layer in (2, 1, 0)], -1))

    def forward(self, states, following, positions):
        layer = self.midlayer
        joined = torch.cat((layer.input_layernorm(following), layer.hidden_norm(states)), -1)
        hidden = (
            states
            + layer.self_attn(joined, self.target.model.language_model.rotary_emb(joined, positions))[0]
        )
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))

    def logits(self, state):
        logits = torch.full((1, 1, VOCAB_SIZE), -torch.inf)
        return logits.index_copy(2, 3 * torch.arange(96), self.lm_head(self.norm(state)))

    def save(self):
        rotary = self.config.text_config.rope_parameters
        own = {"architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": 96, "modal_type": "VLM"}
        return super().save(self.own.to_dict() | own | {"rope_parameters": rotary})


class DFlash(Head):
    size, mask, taps = 6, 300, (0, 1)

    def __init__(self, family):
        super().__init__(family)
        self.own = transformers.Qwen3Config(**SMALL, num_hidden_layers=2)
        self.layers = nn.ModuleList(qwen3.Qwen3DecoderLayer(self.own, at) for at in range(2))
        self.fc, self.hidden_norm, self.norm = linear(2 * WIDTH, WIDTH), *map(qwen3.Qwen3RMSNorm, [WIDTH] * 2)
        randomize(self)

    def drafts(self, seen, count):
        context = self.hidden_norm(self.fc(torch.cat([seen.inputs[layer + 1] for layer in self.taps], -1)))
        masks = self.embed(torch.tensor(self.mask)).expand(1, self.size - 1, -1)
        hidden, rows = torch.cat((seen.following[:, -1:], masks), 1), context.shape[1] + self.size
        angles = qwen3.Qwen3RotaryEmbedding(self.own)(hidden, torch.arange(rows)[None])
        for layer in self.layers:
            joined = torch.cat((context, layer.input_layernorm(hidden)), 1)
            hidden = (
                hidden + layer.self_attn(joined, angles, torch.zeros(1, 1, rows, rows))[0][:, -self.size :]
            )
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.target.lm_head(self.norm(hidden))[0, 1 : count + 1]

    def save(self):
        own = {"mask_token_id": self.mask, "target_layer_ids": list(self.taps)}
        return super().save(
            self.own.to_dict() | {"dflash_config": own, "block_size": self.size, "num_target_layers": 3}
        )


class Assistant(Head):
    """transformers' own."""

    def __init__(self, family):
        super().__init__(family)
        text = RECIPES[family]()[0]["text_config"] | {"hidden_size": 64, "enable_moe_block": False}
        text |= {"layer_types": ["sliding_attention", "full_attention"], "num_hidden_layers": 2}
        text |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"use_double_wide_mlp": False, "use_bidirectional_attention": None}
        clusters = {
            "use_ordered_embeddings": family == "gemma4",
            "num_centroids": 16,
            "centroid_intermediate_top_k": 3,
        }
        config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=WIDTH, **clusters)
        self.model = transformers.Gemma4AssistantForCausalLM(config).eval()
        randomize(self.model)
        if self.model.masked_embedding:
            self.model.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB_SIZE))

    def drafts(self, seen, count):
        state, following, place = seen.final[:, -1:], seen.following[:, -1:], seen.positions[0, :, -1:] + 1
        window = self.config.text_config.sliding_window
        keys = seen.keys | {"sliding_attention": [x[:, :, -window:] for x in seen.keys["sliding_attention"]]}
        for _ in range(count):
            out = self.model(
                inputs_embeds=torch.cat((following, state), -1), position_ids=place, shared_kv_states=keys
            )
            logits = out.logits[0, 0]
            yield (
                logits.masked_fill(logits == logits.min(), -torch.inf)
                if self.model.masked_embedding
                else logits
            )
            state, following = out.last_hidden_state, self.embed(logits.argmax())

    def save(self):
        self.folder = scratch_folder()
        self.model.save_pretrained(self.folder)
        self.options = {"model": tiny_checkpoint(self.family), "draft": self.folder}
        return self


KINDS = [
    *((MultiToken, family) for family in ("qwen3_5", "qwen3_5_moe", "glm_ocr")),
    (Eagle3, "qwen3_vl"),
    (DFlash, "qwen3_5"),
    *((Assistant, family) for family in ("gemma4", "gemma4_moe")),
]


@cache
def head_of(kind, family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return kind(family).requires_grad_(False).save()
