"""Routes that answer with numbers, and models that are adapters."""

import io
import json

import openai
import pytest
import torch
from PIL import Image

import fastlook
from tests.server.harness import (
    CHAT,
    HELLO,
    SHORT,
    about,
    data_url,
    error_of,
    is_idle,
    picture,
    serving,
    wait_until,
)
from tests.support.adapters import save_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.command import run
from tests.support.tracing import trace_logits

LABELS, URL = ["cat", "dog", "at"], data_url(picture())


def test_classify_everywhere(model, http, checkpoint, tmp_path):
    expected = model.classify("What is this?", [picture()], labels=LABELS)
    body = http.post("/v1/classify", json={"messages": about(URL), "labels": LABELS}).json()
    assert (body["label"], body["labels"]) == (next(iter(expected)), pytest.approx(expected, rel=1e-3))

    (tmp_path / "a.png").write_bytes(picture())
    flags = "--model", checkpoint, "--device", "cpu", "--dtype", "float32", "--labels", "cat, dog,at"
    printed = run("ask", "What is this?", tmp_path / "a.png", *flags).out
    assert printed.splitlines() == [f"{share:.4f}\t{label}" for label, share in expected.items()]
    assert (
        run("batch", tmp_path, "-o", tmp_path / "out.jsonl", "--prompt", "What is this?", *flags).status == 0
    )
    line = json.loads((tmp_path / "out.jsonl").read_text())
    assert (line["text"], line["labels"]) == (body["label"], pytest.approx(expected, rel=1e-3))


def test_embeddings_with_openais_client(model, http):
    client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)
    found = client.embeddings.create(model="any", input=["a cat", "a dog"], dimensions=16)
    for each, expected in zip(found.data, model.embed(["a cat", "a dog"], dimensions=16), strict=True):
        assert each.embedding == pytest.approx(expected, abs=1e-4)
    assert found.usage.prompt_tokens > 0

    messages = [*about(URL, "a cat"), {"role": "assistant", "content": [{"type": "text", "text": ""}]}]
    body = http.post("/v1/embeddings", json={"messages": messages, "continue_final_message": True}).json()
    expected = model.embed({"text": "a cat", "image": picture()})
    assert body["data"][0]["embedding"] == pytest.approx(expected, abs=1e-4)


def test_more_inputs_than_the_queue_holds_take_turns(model):
    with serving(model, max_queue=2) as http:
        data = http.post("/v1/embeddings", json={"input": list("abcde")}).json()["data"]
    assert data[4]["embedding"] == pytest.approx(model.embed("e"), abs=1e-4)


def test_rerank_asks_yes_or_no(checkpoint, monkeypatch):
    judge = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
        'Note that the answer can only be "yes" or "no".'
    )
    asked = "<Instruct>: Find it.<Query>:a cat\n<Document>:"
    contents = [[asked + "thin"], [asked, {"image": Image.open(io.BytesIO(picture()))}], [asked + "NULL"]]
    documents = ["thin", {"content": [{"type": "image_url", "image_url": {"url": URL}}]}, {"text": ""}]
    with fastlook.load(checkpoint, device="cpu", dtype="float32") as model, serving(model) as http:
        request = {"query": "a cat", "documents": documents, "instruction": "Find it."}
        assert "Serve a reranker" in error_of(http.post("/v1/rerank", json=request), 400)["message"]
        model._scorer._known |= {"yes": [70], "no": [80]}  # the tiny vocabulary has neither word
        results = http.post("/v1/rerank", json=request).json()["results"]
        best = http.post("/v1/rerank", json=request | {"top_n": 1}).json()["results"]
        prompts = [
            [{"role": "system", "content": judge}, {"role": "user", "content": each}] for each in contents
        ]
        logits = torch.cat([trace_logits(model, prompt, forced=[0]) for prompt in prompts])
    scores, order = (logits[:, 70] - logits[:, 80]).sigmoid().sort(descending=True)
    assert [each["index"] for each in results + best] == [*order.tolist(), order[0]]
    assert [each["relevance_score"] for each in results] == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_with_logprobs_as_a_harness_asks(model, http, max_tokens):
    text = "the cat is thin"
    answer = model.generate(text, raw=True, max_tokens=1, prompt_logprobs=1)
    for prompt in text, [model._prompts.build(text, raw=True).token_ids]:
        request = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        (choice,) = http.post("/v1/completions", json=request).json()["choices"]
        found = choice["logprobs"]
        assert {len(each) for each in found.values()} == {answer.prompt_tokens + max_tokens}
        expected = [token and token.logprob for token in answer.prompt_logprobs]
        assert found["token_logprobs"][: len(expected)] == pytest.approx(expected, abs=1e-4)
        for token, offset in list(zip(found["tokens"], found["text_offset"], strict=True))[: len(expected)]:
            assert choice["text"][offset:].startswith(token)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("classify", {"messages": HELLO}, "labels"),
        ("classify", {"messages": HELLO, "labels": ["a", "a"]}, "labels"),
        ("classify", {"labels": LABELS}, "messages"),
        ("embeddings", {}, "input"),
        ("embeddings", {"input": ["a", ""]}, "input"),
        ("embeddings", {"input": [[1, 2]]}, "input[0]"),
        ("embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ("embeddings", {"messages": about("photo.jpg")}, "messages[0].content[0]"),
        ("rerank", {"query": "a", "documents": []}, "documents"),
        (
            "rerank",
            {"query": "a", "documents": [{"content": [{"type": "image", "url": "a.jpg"}]}]},
            "documents[0].content[0]",
        ),
    ],
)
def test_refusals_name_their_field(http, route, body, param):
    assert error_of(http.post(f"/v1/{route}", json=body), 400)["param"] == param
    wait_until(lambda: is_idle(http))


def test_a_model_that_thinks_is_classified_without_thoughts(thinker):
    with serving(thinker.model, defaults={"thinking": True, "temperature": 1}) as http:
        body = http.post("/v1/classify", json={"messages": HELLO, "labels": LABELS}).json()
    assert body["usage"]["prompt_tokens"] == thinker.model._count_tokens(HELLO, None, {"thinking": False})


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters_are_models(tmp_path):
    save_adapter("llama", tmp_path)
    with (
        fastlook.load(
            tiny_checkpoint("llama"), device="cpu", dtype="float32", adapters={"law": tmp_path}
        ) as model,
        serving(model, served_name="base") as http,
    ):
        assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["base", "law"]
        assert http.get("/v1/models/law").json()["parent"] == "base"
        for name, adapter in ("base", None), ("law", "law"), (None, None):
            body = http.post(CHAT, json=SHORT | {"model": name, "logprobs": True, "temperature": 0}).json()
            expected = model.generate(
                HELLO, adapter=adapter, max_tokens=1, logprobs=0, temperature=0
            ).logprobs[0]
            assert body["model"] == (name or "base")
            assert body["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(
                expected.logprob, abs=1e-4
            )
            body = http.post("/v1/embeddings", json={"model": name, "input": "a"}).json()
            assert body["data"][0]["embedding"] == pytest.approx(model.embed("a", adapter=adapter), abs=1e-4)
        for name in "other", ["law"]:
            assert error_of(http.post(CHAT, json=SHORT | {"model": name}), 404)["code"] == "model_not_found"
    refused = run("serve", "--lora", "law")
    assert (refused.status != 0, "legal=./lora" in refused.err) == (True, True)
