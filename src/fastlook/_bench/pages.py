"""Reading pages: one alone, many at once from memory, and a scanned PDF on disk through the `ocr` job."""

import io
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
from PIL import Image

from fastlook._batch.job import Job
from fastlook._batch.ocr import run_ocr
from fastlook._batch.recipes import Recipe
from fastlook._bench.figures import check_length, timed_answer
from fastlook._bench.workload import GREEDY, QUESTION, photos
from fastlook._engine.model import Model
from fastlook._engine.options import Options
from fastlook._errors import GenerationError

_SIZE = 1240, 1754  # A4 at 150 dpi
_POINTS = [(side - 0.1) * 72 / 200 for side in _SIZE]  # so that a PDF's page is drawn at that size
_TOGETHER, _WARM_UP_PAGES, _WARM_UP_TOKENS = 128, 32, 16
_PLAIN = GREEDY | Options(skip_special_tokens=False, stop_on_repeat=False)  # random weights do loop


def page_figures(model: Model, pages: int, tokens: int) -> Iterator[dict[str, float]]:
    """Each figure as soon as it is known."""
    together, warm_up = min(pages, _TOGETHER), min(pages, _WARM_UP_PAGES)
    first, *scans = _scans(range(1 + warm_up + together), quality=90)
    _answer_together(model, scans[:warm_up], _WARM_UP_TOKENS)
    timed_answer(model, QUESTION, scans[0], _WARM_UP_TOKENS, _PLAIN)
    one = timed_answer(model, QUESTION, first, tokens, _PLAIN)
    yield {"page_prompt_tokens": one.answer.prompt_tokens, "page_decode_tok_s": one.decode_tok_s}
    yield {"pages_per_s": together / _answer_together(model, scans[warm_up:], tokens)}

    with tempfile.TemporaryDirectory(prefix="fastlook-bench-") as folder:
        _write_pdf(path := Path(folder, "scans.pdf"), pages)
        job = Job(output=Path(folder), model=model, options=_PLAIN | {"max_tokens": tokens})
        start = time.perf_counter()
        tally = run_ocr([str(path)], job, Recipe(QUESTION, {}), lambda _: None)
        seconds = time.perf_counter() - start
    if tally.failed:
        raise GenerationError(f"{tally.failed} pages failed. The first: {tally.first_error}")
    yield {"pages": pages, "ocr_pages_per_s": pages / seconds}


def _scans(numbers: range, quality: int) -> list[bytes]:
    """JPEGs, no two alike."""
    scene = np.asarray(Image.open(io.BytesIO(next(photos()))).resize(_SIZE))

    def scan(number: int) -> bytes:
        file = io.BytesIO()
        Image.fromarray(np.roll(scene, (number, 37 * number), axis=(0, 1))).save(
            file, "JPEG", quality=quality
        )
        return file.getvalue()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(scan, numbers))


def _answer_together(model: Model, scans: list[bytes], tokens: int) -> float:
    start = time.perf_counter()
    for answer in model.generate_many(
        [{"prompt": QUESTION, "images": scan, "max_tokens": tokens, **_PLAIN} for scan in scans]
    ):
        check_length(len(answer.token_ids), tokens)
    return time.perf_counter() - start


def _write_pdf(path: Path, pages: int) -> None:
    document = pdfium.PdfDocument.new()
    for scan in _scans(range(pages), quality=75):
        page, image = document.new_page(*_POINTS), pdfium.PdfImage.new(document)
        image.load_jpeg(io.BytesIO(scan), inline=True)
        image.set_matrix(pdfium.PdfMatrix().scale(*_POINTS))
        page.insert_obj(image)
        page.gen_content()
        page.close()
    document.save(path)
    document.close()
