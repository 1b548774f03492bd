import fnmatch
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, errors
from safetensors.torch import save_file
from tqdm import tqdm

from fastlook import FastlookWarning, LoadError
from fastlook._checkpoint.loader import open_checkpoint
from tests.checkpoint.folders import copy_of, edit_json, gap, logits, save_shards, tensors_of
from tests.support.checkpoints import tiny_checkpoint

NAME, COMMIT = "owner/model", "a" * 40
SHARDS = {f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}


class Hub:
    """Stands in for the two calls that use the network, and fills a real cache."""

    def __init__(self, repository, cache):
        self.repository, self.root = repository, cache / "models--owner--model"
        self.snapshot = self.root / "snapshots" / COMMIT
        self.failure, self.calls = None, 0

    def model_info(self, name, timeout):
        self._call()
        files = [path for path in self.repository.rglob("*") if path.is_file()]
        names = [str(path.relative_to(self.repository)) for path in files]
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def snapshot_download(self, name, revision, allow_patterns, tqdm_class):
        self._call()
        assert revision in (None, COMMIT)
        for folder in (self.snapshot, self.root / "refs"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.root / "refs" / "main").write_text(COMMIT)
        for path in (tqdm_class or tqdm)(self.repository.rglob("*")):
            if any(fnmatch.fnmatch(path.relative_to(self.repository), p) for p in allow_patterns):
                shutil.copy(path, self.snapshot)
        return str(self.snapshot)

    def _call(self):
        self.calls += 1
        if self.failure:
            raise self.failure

    def downloaded(self):
        return {path.name for path in self.snapshot.iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repository = copy_of("llava", tmp_path)
    save_shards(tensors_of("llava"), repository)
    save_shards(tensors_of("llava"), repository, save_file, "model.safetensors")
    (repository / "onnx").mkdir()
    for extra in ("onnx/decoder.onnx", "modeling.py", "consolidated.safetensors"):
        (repository / extra).touch()
    hub = Hub(repository, tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", hub.model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    return hub


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    first = logits(NAME)
    small = {path.name for path in tiny_checkpoint("llava").iterdir()} - {"model.safetensors"}
    assert hub.downloaded() == small | SHARDS | {"model.safetensors.index.json"}
    hub.calls = 0
    assert gap(logits(NAME), first) == gap(logits(tiny_checkpoint("llava")), first) == 0
    assert hub.calls == 0


@pytest.mark.parametrize("terminal", [False, True])
def test_a_download_is_a_bar_on_a_terminal_and_a_line_in_a_log(hub, terminal, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils.are_progress_bars_disabled", lambda: False)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    open_checkpoint(NAME)
    shown = capsys.readouterr().err
    assert ("\r" in shown, f"Downloading {NAME}: " in shown) == (terminal, not terminal)


def test_an_unsupported_model_is_refused_before_its_weights_come(hub):
    (hub.repository / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(LoadError, match=r"'gpt2', which is not supported.*llava"):
        logits(NAME)
    assert not hub.downloaded() & SHARDS


@pytest.mark.parametrize(
    "file",
    [
        min(SHARDS),
        "tokenizer.json",
        "preprocessor_config.json",
        "chat_template.jinja",
        "generation_config.json",
    ],
)
def test_a_partial_cache_is_completed(hub, file):
    first = logits(NAME)
    (hub.snapshot / file).unlink()
    assert gap(logits(NAME), first) == 0
    assert file in hub.downloaded()


def test_a_partial_cache_without_a_network_names_what_it_lacks(hub):
    logits(NAME)
    (hub.snapshot / min(SHARDS)).unlink()
    hub.failure = ConnectionError("no route")
    with pytest.raises(LoadError, match=f"lacks {min(SHARDS)}"):
        logits(NAME)


def test_a_cache_that_may_lack_its_template_is_warned_of_and_asked_about_once(hub):
    logits(NAME)
    (hub.snapshot / "chat_template.jinja").unlink()
    shutil.rmtree(hub.root / ".no_exist")  # as another program leaves it
    hub.failure = ConnectionError("no route")
    with pytest.warns(FastlookWarning, match=r"lacks chat_template\.jinja, chat_template\.json"):
        open_checkpoint(NAME)
    (hub.repository / "chat_template.jinja").unlink()
    hub.failure, hub.calls = None, 0
    assert [open_checkpoint(NAME).chat_template for _ in range(2)] == [None, None]
    assert hub.calls == 1


def test_a_folder_comes_before_a_hub_name(hub, tmp_path, monkeypatch):
    shutil.copytree(tiny_checkpoint("llama"), tmp_path / NAME)
    edit_json(tmp_path / NAME / "config.json", rms_norm_eps=0.5)
    monkeypatch.chdir(tmp_path)
    assert (open_checkpoint(NAME).config.rms_norm_eps, hub.calls) == (0.5, 0)


def answered(kind, status):
    error = kind.__new__(kind)
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("failure", "remedy"),
    [
        (answered(errors.GatedRepoError, 403), "is gated. Accept its terms.*HF_TOKEN"),
        (answered(errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (ConnectionError("no route"), r"\(no route\). Check the connection"),
    ],
    ids=["gated", "unknown", "offline", "unreachable"],
)
def test_a_refusal_says_what_to_do(hub, failure, remedy):
    hub.failure = failure
    with pytest.raises(LoadError, match=f"{NAME}.*{remedy}"):
        open_checkpoint(NAME)


@pytest.mark.hub
def test_a_real_model_opens_without_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    checkpoint = open_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert checkpoint.tokenizer.convert_tokens_to_ids("<end_of_utterance>") in checkpoint.eos_token_ids
    assert (checkpoint.dtype, checkpoint.image_config["max_image_size"]) == (
        torch.bfloat16,
        {"longest_edge": 512},
    )
    assert 0 < sum(path.lstat().st_size for path in tmp_path.rglob("*")) < 20e6
