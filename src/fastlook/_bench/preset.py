"""What describes a model at its true shape."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    config: dict[str, Any]
    image_config: dict[str, Any]
    processor_config: dict[str, Any]
    template: str
    special_tokens: dict[str, int]
    token_roles: dict[str, str]  # keys of tokenizer_config.json
    adds_bos: bool = False
    drafters: dict[str, dict[str, Any]] = field(default_factory=dict)  # configs, by a name for --draft

    @property
    def text_config(self) -> dict[str, Any]:
        return self.config["text_config"]


def chat_template(turn: str, image: str, reply: str, opening: str = "", video: str = "") -> str:
    """`turn` is written once a message, with PARTS standing for its images and texts."""
    parts = (
        "{% for part in message.content %}"
        f"{{{{ {image!r} if part.type == 'image' else {video!r} if part.type == 'video' else part.text }}}}"
        "{% endfor %}"
    )
    return (
        f"{{{{ {opening!r} }}}}{{% for message in messages %}}{turn.replace('PARTS', parts)}{{% endfor %}}"
        f"{{{{ {reply!r} if add_generation_prompt }}}}"
    )


def text_config(
    kind: str, vocab: int, hidden: int, inner: int, layers: int, heads: tuple[int, int], **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": kind,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        **rest,
    }


CLIP_COLORS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
EVEN_COLORS = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
