"""/v1/classify, /v1/embeddings and /v1/rerank: requests that are answered with numbers."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, cast

from pydantic import BeforeValidator, Field

from fastlook._engine.options import PROMPT_OPTIONS
from fastlook._errors import InputError
from fastlook._server.protocol.chat import add_message, add_parts
from fastlook._server.protocol.completion import Choice, Completion, Usage
from fastlook._server.protocol.conversation import Transcript, read_conversation
from fastlook._server.protocol.requests import (
    ChatRequest,
    ContentPart,
    Fields,
    Request,
    Strings,
    Unsupported,
    as_parts,
)
from fastlook._server.settings import Settings

if TYPE_CHECKING:
    from fastlook import Model

MOST_INPUTS = 2048  # OpenAI's
_PROMPT_FIELDS = frozenset(
    """messages max_image_tokens fps max_frames max_video_tokens mm_processor_kwargs
    chat_template_kwargs""".split()  # noqa: SIM905
)
_WHOLE = ((), "Inputs are never cut. Shorten them.")
# Qwen3-VL-Reranker's.
_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_TASK = "Given a search query, retrieve relevant candidates that answer the query."


@dataclass(frozen=True)
class Numbers:
    """Stands where a completion has its writer."""

    kind: Literal["labels", "embedding", "relevance"]
    model: str
    body: Callable[[list[Any]], dict[str, Any]]  # from each choice's value

    def whole(self, answers: Sequence[Any], usage: Usage) -> dict[str, Any]:
        values = [each.labels if self.kind == "labels" else each.value for each in answers]
        counts = dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens)
        return {"model": self.model, **self.body(values), "usage": counts}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_item(value: Any) -> Any:
    """A text, {"text": ...} as Cohere has it, or {"content": [parts]} as vLLM does."""
    if isinstance(value, dict) and value.keys() == {"text"}:
        value = value["text"]
    return {"content": value} if isinstance(value, str) else value


class ClassifyRequest(Request):
    passed_on = _PROMPT_FIELDS

    labels: Strings


class EmbeddingRequest(Request):
    unsupported: ClassVar[Unsupported] = {
        "truncate_prompt_tokens": _WHOLE,
        "add_special_tokens": ((True,), "The tokenizer's are always added."),
    }
    passed_on = _PROMPT_FIELDS | {
        "continue_final_message",
        "add_generation_prompt",
    }  # the recipe settles these

    input: Annotated[Strings, BeforeValidator(_listed)] = Field(default=[], max_length=MOST_INPUTS)
    instruction: str | None = None
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"


class Item(Fields):
    content: Annotated[list[ContentPart], Field(fail_fast=True, max_length=64), BeforeValidator(as_parts)]


class RerankRequest(Request):
    unsupported: ClassVar[Unsupported] = {"truncate_prompt_tokens": _WHOLE, "max_tokens_per_doc": _WHOLE}
    passed_on = _PROMPT_FIELDS - {"messages"}

    query: Annotated[Item, BeforeValidator(_as_item)]
    documents: Annotated[list[Annotated[Item, BeforeValidator(_as_item)]], BeforeValidator(_listed)] = Field(
        min_length=1, max_length=MOST_INPUTS, fail_fast=True
    )
    instruction: str = _TASK
    top_n: int = Field(default=0, ge=0)
    return_documents: bool = True


def plan_classify(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = ClassifyRequest.read(fields)
    chat = ChatRequest.read(request.shared(fields))
    if not chat.messages:
        raise InputError("messages needs at least one message.", "messages")
    transcript = _transcript(chat)

    def body(values: list[dict[str, float]]) -> dict[str, Any]:
        return {"object": "classification", "label": next(iter(values[0])), "labels": values[0]}

    numbers = Numbers("labels", settings.served_name or model.name, body)
    return _completion(
        [transcript.messages], {"labels": request.labels}, chat, transcript, numbers, model, settings
    )


def plan_embeddings(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request = EmbeddingRequest.read(fields)
    chat = ChatRequest.read({name: fields[name] for name in _PROMPT_FIELDS & fields.keys()})
    if bool(request.input) == bool(chat.messages):
        raise InputError("Give either input, with one or more texts, or messages.", "input")
    transcript = _transcript(chat)

    def written(vector: Any) -> Any:
        if request.encoding_format == "float":
            return vector.tolist()
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    def body(vectors: list[Any]) -> dict[str, Any]:
        data = [
            {"object": "embedding", "index": at, "embedding": written(each)}
            for at, each in enumerate(vectors)
        ]
        return {"object": "list", "data": data}

    numbers = Numbers("embedding", settings.served_name or model.name, body)
    own = {"instruction": request.instruction, "dimensions": request.dimensions}
    prompts: Sequence[Any] = [transcript.messages] if chat.messages else request.input
    field = "messages" if chat.messages else "input"
    return _completion(prompts, own, chat, transcript, numbers, model, settings, field)


def plan_rerank(fields: dict[str, Any], model: "Model", settings: Settings) -> Completion:
    request, transcript = RerankRequest.read(fields), Transcript()
    named = {"query": request.query} | {f"documents[{at}]": each for at, each in enumerate(request.documents)}
    for where, item in named.items():
        transcript.begin("user")
        add_parts(transcript, item.content, where)

    def body(scores: list[float]) -> dict[str, Any]:
        results: list[dict[str, Any]] = []
        for at in sorted(range(len(scores)), key=scores.__getitem__, reverse=True)[: request.top_n or None]:
            results.append({"index": at, "relevance_score": scores[at]})
            if request.return_documents:
                texts = (part.text or "" for part in request.documents[at].content)
                results[-1]["document"] = {"text": "".join(texts)}
        return {"object": "list", "results": results}

    numbers = Numbers("relevance", settings.served_name or model.name, body)
    chat = ChatRequest.read(request.shared(fields))
    # For now each choice has the query, every document and the task. See `rerank_inputs`.
    prompts = [transcript.messages] * len(request.documents)
    own = {"instruction": request.instruction}
    return _completion(prompts, own, chat, transcript, numbers, model, settings, "documents")


def rerank_inputs(choice: Choice, images: Sequence[Any]) -> tuple[list[Any], list[list[Any]], dict[str, Any]]:
    """From a choice of `plan_rerank` whose files have been read: the question, the documents and options."""
    options: dict[str, Any] = dict(choice.options)
    media = {"image": iter(images), "video": iter(options.pop("videos", ()))}
    query, *documents = (
        [
            part | {kind: next(media[kind])} if (kind := part["type"]) in media else part["text"]
            for part in cast(dict[str, Any], message)["content"]
            if part.get("text") != ""
        ]
        or ["NULL"]
        for message in choice.prompt
    )
    question = ["<Instruct>: ", options.pop("instruction"), "<Query>:", *query, "\n<Document>:"]
    return question, documents, options


def judging(question: list[Any], document: list[Any]) -> list[dict[str, Any]]:
    """Texts that touch become one, so that no template puts anything between them."""
    content: list[Any] = []
    for is_text, parts in groupby(question + document, lambda part: isinstance(part, str)):
        run = list(parts)
        content += ["".join(run)] if is_text else run
    return [{"role": "system", "content": _JUDGE}, {"role": "user", "content": content}]


def _transcript(chat: ChatRequest) -> Transcript:
    transcript = Transcript()
    for number, message in enumerate(chat.messages):
        add_message(transcript, message, f"messages[{number}]")
    return transcript


def _completion(
    prompts: Sequence[Any],
    own: Mapping[str, Any],
    chat: ChatRequest,
    transcript: Transcript,
    numbers: Numbers,
    model: "Model",
    settings: Settings,
    field: str = "messages",
) -> Completion:
    if not hasattr(model, "_scorer"):
        raise InputError(f"{model.name} is a speech model. Serve one that reads text.", "model")
    read = read_conversation(chat, transcript, {"messages": field}, model, settings)
    options: Any = {name: value for name, value in read.options.items() if name in PROMPT_OPTIONS}
    if "enable_thinking" not in chat.chat_template_kwargs:  # the server's default is for answers in words
        options.pop("thinking", None)
    choices = [Choice(prompt, options | own) for prompt in prompts]
    names = {**read.names, "inputs": field}
    return Completion(choices, transcript.attachments, False, cast(Any, numbers), names, 1, read.bounds)
