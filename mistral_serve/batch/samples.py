"""The prompts that `prepare --calibrate` fits 4-bit weights to: our own conversations, and the rows of a job."""

import io
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.resources import files

from PIL import Image, ImageDraw

from mistral_serve.batch.answers import Work
from mistral_serve.batch.arguments import Job, shared_request
from mistral_serve.batch.fingerprint import RowKeys
from mistral_serve.batch.openai_batch import RequestReader, holds_requests
from mistral_serve.batch.prompts import Prompter
from mistral_serve.batch.readers import open_input
from mistral_serve.chat import Codec
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.documents.reading import read_documents
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest, Part
from mistral_serve.schemas.tokens import Prompt
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

# All tokens are in memory together, at each matrix. One row gets only a share, so that several are seen.
MOST_TOKENS, MOST_OF_A_ROW = 16384, 4096
LONGEST_CONTEXT = 1 << 17


def sample_prompts(job: Job | None, settings: Settings) -> list[Prompt]:
    """Ours are always among them: a job's rows have no answers, and may be few, or all of one kind."""
    codec = Codec(find_checkpoint(settings, weights=False).folder, settings)

    def encode(request: ChatRequest) -> Prompt:
        documents = wait_for(read_documents(request, settings, codec.longest_side))
        return codec.tokenize(request, documents, LONGEST_CONTEXT)

    theirs: list[Prompt] = []
    room = MOST_TOKENS
    for number, request in enumerate(_requests(job, settings) if job else (), start=1):
        try:
            if isinstance(request, InvalidRequest):
                raise request
            theirs.append(_start_of(encode(request), min(room, MOST_OF_A_ROW)))
        except InvalidRequest as error:
            log.warning("Row %s is left out: %s", number, error)
            continue
        if not (room := room - len(theirs[-1].token_ids)):
            break
    if job:
        if not theirs:
            raise InvalidRequest("--calibrate", f"no row of {job.input} can be used")
        log.info("Calibrating on %s rows of %s, with %s tokens", len(theirs), job.input, f"{MOST_TOKENS - room:,}")
    return [*map(encode, _our_requests(with_picture=codec.longest_side > 0)), *theirs]


def _requests(job: Job, settings: Settings) -> Iterator[ChatRequest | InvalidRequest]:
    """What a batch job would ask for each row, or why it would not."""
    table = open_input(job, settings)
    in_openais_format = job.prompt is None and holds_requests(table)
    reader = RequestReader(job, settings) if in_openais_format else Prompter(table.columns, job, settings)
    work = Work(shared_request(job, settings), table.folder.absolute(), settings)
    keys = RowKeys([], work.shared, work.folder, settings)
    for number, row in enumerate(table.rows(), start=1):
        try:
            if row.error:
                raise InvalidRequest("INPUT", row.error)
            _, question = keys.of(reader.question(table.as_meant(row)))
            yield work.task(number, question).with_files(settings)
        except InvalidRequest as error:
            yield error


def _start_of(prompt: Prompt, length: int) -> Prompt:
    images = (replace(image, positions=[at for at in image.positions if at < length]) for image in prompt.images)
    return Prompt(prompt.token_ids[:length], tuple(image for image in images if image.positions))


def _our_requests(with_picture: bool) -> Iterator[ChatRequest]:
    """The first conversation is about an invoice, which a model that can see is also shown as a page."""
    text = (files(__package__) / "samples.txt").read_text(encoding="utf-8")
    for number, conversation in enumerate(re.split(r"\n\n(?=\[user\]\n)", text)):
        turns = re.findall(r"(?ms)^\[(user|assistant)\]\n(.*?)\s*(?=^\[(?:user|assistant)\]$|\Z)", conversation)
        messages = [{"role": role, "content": content} for role, content in [*turns, ("user", "Thank you.")]]
        yield ChatRequest.parse({"messages": messages})
        if with_picture and number == 0:
            question, _, invoice = turns[0][1].partition("\n\n")
            shown = {"role": "user", "content": [Part.file(_page(invoice)), question]}
            yield ChatRequest.parse({"messages": [shown, messages[1], messages[-1]]})


def _page(text: str) -> bytes:
    page, file = Image.new("RGB", (560, 280), "white"), io.BytesIO()
    ImageDraw.Draw(page).multiline_text((20, 20), text.replace("£", "$"), "black", font_size=19, spacing=28)
    page.save(file, "PNG")
    return file.getvalue()
