import shutil
from types import SimpleNamespace

import pytest

import fastlook
from tests.prompt.support import loaded_with, tokenizer_with
from tests.server.harness import KEY, client_for, serving, serving_process
from tests.support.checkpoints import tiny_checkpoint
from tests.support.tokens import TEMPLATE

TOOLS_TEMPLATE = "{% if tools %}Tools: {{ tools | map(attribute='function.name') | join(', ') }}{% endif %}"
THINKING_TEMPLATE = (
    "{{ mood }}{% for message in messages %}{{ message.reasoning_content }}{% endfor %}"
    + TEMPLATE
    + "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"
)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A tiny vision model whose template has tools."""
    folder = shutil.copytree(tiny_checkpoint("llava_next"), tmp_path_factory.mktemp("served") / "tiny")
    template = folder / "chat_template.jinja"
    template.write_text(TOOLS_TEMPLATE + template.read_text())
    return folder


@pytest.fixture(scope="session")
def model(checkpoint):
    with fastlook.load(checkpoint, device="cpu", dtype="float32") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def http(model):
    """A client of a server with the default settings. Its thread must not run on into other files' tests."""
    with serving(model) as client:
        yield client


@pytest.fixture(scope="session")
def server(checkpoint, tmp_path_factory):
    """A real server process. It has a key, given through the environment."""
    log = tmp_path_factory.mktemp("server") / "log"
    with serving_process(checkpoint, log, FASTLOOK_API_KEY=KEY) as running:
        yield running
        assert "Traceback" not in log.read_text()


@pytest.fixture(scope="session")
def server_http(server):
    with client_for(server.url, headers={"Authorization": f"Bearer {KEY}"}) as client:
        yield client


@pytest.fixture(scope="module")
def thinker():
    """A tiny model whose template opens its thoughts unless it is told not to, and a server of it."""
    tokenizer = tokenizer_with(plain=("<think>", "</think>"))
    with loaded_with(tokenizer, THINKING_TEMPLATE) as model, serving(model) as http:
        yield SimpleNamespace(model=model, http=http, url=str(http.base_url))
