"""How each kind of model is asked to read a page, and how its answer becomes Markdown."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from fastlook._checkpoint.files import Location, locate
from fastlook._engine.options import Options
from fastlook._errors import LoadError

EMPTY_TABLE = re.compile(r"<otsl>(<loc_\d+>)*(</otsl>|<caption>)")  # in DocTags: found, and left unread

_FENCED = re.compile(r"```(?:markdown|md)\n(.*?)(?:\n```)?", re.DOTALL)
_TAG = re.compile(r"</?\w+>")


def _unfenced(text: str) -> str:
    return found[1] if (found := _FENCED.fullmatch(text.strip())) else text


@dataclass(frozen=True)
class Recipe:
    """A PDF is drawn at 200 dpi, and an OCR model's image processor brings that to its own page size."""

    prompt: str
    options: Options
    to_markdown: Callable[[str], str] = _unfenced
    table_ends: tuple[int, ...] = ()  # the tokens that follow a table's last cell


_GENERAL = Recipe(
    "Transcribe this page as Markdown, in reading order, with its headings, lists and tables. "
    "Write only what is on the page.",
    {"max_tokens": 8192, "max_image_tokens": 4096, "temperature": 0},
)
_LIGHTON = Recipe("", {"max_tokens": 4096})  # it was trained on the picture alone
_PUBLISHED = {
    "glm_ocr": Recipe("Text Recognition:", {"max_tokens": 8192}),
    "paddleocr_vl": Recipe("OCR:", {"max_tokens": 8192}),
    "lighton_ocr": _LIGHTON,
}


def recipe_for(model: Location) -> Recipe:
    files = locate(model)
    config = files.json("config.json")
    if "lightonocr" in str(config.get("architectures")).lower():  # most are saved as mistral3
        return _LIGHTON
    added = {token["content"]: token["id"] for token in files.json("tokenizer.json").get("added_tokens", ())}
    if "<doctag>" in added:
        ends = tuple(added[name] for name in ("</otsl>", "<caption>") if name in added)
        options: Options = {"max_tokens": 8192, "skip_special_tokens": False}
        return Recipe("Convert this page to docling.", options, doctags_converter(), ends)
    return _PUBLISHED.get(str(config.get("model_type")), _GENERAL)


def doctags_converter() -> Callable[[str], str]:
    try:
        from docling_core.types.doc.document import DoclingDocument, DocTagsDocument
    except ImportError:
        raise LoadError(
            "This model writes DocTags, which docling-core turns into Markdown. "
            "Install it with: pip install 'fastlook[docling]'"
        ) from None

    def convert(text: str) -> str:
        pages = DocTagsDocument.from_doctags_and_image_pairs([text], None)
        # docling drops text that is in no element, as when --prompt asks a question.
        markdown = DoclingDocument.load_from_doctags(pages).export_to_markdown()
        return markdown or _TAG.sub("", text)

    return convert
