"""Chat templates for LLaVA checkpoints that saved none. They write the prompts of the `-hf` releases."""

from collections.abc import Collection

# Sets `said` to a message's images, then its text.
_EACH_MESSAGE = (
    "{% for message in messages %}{% set said %}"
    "{% if message.content is string %}{{ message.content | replace('<image>', 'MARKER') }}{% else %}"
    "{% for part in message.content if part.type == 'image' %}{{ 'MARKER\\n' }}{% endfor %}"
    "{{ message.content | selectattr('type', 'eq', 'text') | map(attribute='text') | join(' ') }}"
    "{% endif %}{% endset %}"
)
_VICUNA = (
    "{% if message.role != 'system' %}{{ message.role | upper }}: {% endif %}{{ said + ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_MISTRAL = (
    "{% if message.role == 'user' %}[INST] {{ said }} [/INST]"
    "{% elif message.role == 'assistant' %} {{ said + eos_token }}{% endif %}{% endfor %}"
)
_CHATML = (
    "<|im_start|>{{ message.role + '\\n' + said + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def template_for(text_model: str, added_tokens: Collection[str], image_marker: str) -> str:
    turns = _MISTRAL if text_model == "mistral" else _CHATML if "<|im_start|>" in added_tokens else _VICUNA
    return _EACH_MESSAGE.replace("MARKER", image_marker) + turns
