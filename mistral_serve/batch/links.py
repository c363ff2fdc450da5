"""Files behind URLs. An answer is saved with the version that the host gave, and holds until it gives another."""

import asyncio
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import httpx2

from mistral_serve.batch.answerer import Task, Version
from mistral_serve.batch.journal import Entry
from mistral_serve.documents.download import read_body, visit
from mistral_serve.documents.fetch import file_parts
from mistral_serve.documents.limits import Limits, Refused, blaming
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.runtime.many import for_each
from mistral_serve.schemas import ChatRequest, Message, Part
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

AT_ONCE = 16  # enough to hide the wait, and polite to one host
_HEADERS = ("etag", "last-modified")  # the surer one first
_DIGEST = "sha256"  # of the bytes, which is surer still, but takes a download to compare
_HOST = re.compile(r"\s*https?://([^/?#]*)", re.IGNORECASE)


def urls_in(messages: Iterable[Message]) -> Iterator[str]:
    return (part.url for message in messages for part in message.content if _HOST.match(part.url))


async def load(task: Task, settings: Settings) -> tuple[ChatRequest, dict[str, Version]]:
    """The request with the bytes of each local or linked file, and the versions of the linked ones."""
    request = await asyncio.to_thread(task.with_files, settings)
    limits, files, versions = Limits(settings), dict[str, bytes](), dict[str, Version]()
    fields = {part.url: field for field, part in file_parts(request).items() if _HOST.match(part.url)}

    async def read(url: str, response: httpx2.Response, host: str, limits: Limits) -> tuple[bytes, Version]:
        return await read_body(url, response, host, limits), await _version(response)

    async def download(url: str) -> None:
        with blaming(fields[url]):
            files[url], version = await visit(url, limits, partial(read, url))
        versions[_name(url)] = version | {_DIGEST: hashlib.sha256(files[url]).hexdigest()}

    def filled(part: Part) -> Part:
        return part.with_data(files[part.url]) if part.url in files else part

    await for_each(download, fields, min(len(fields), AT_ONCE))
    messages = [each.model_copy(update={"content": [*map(filled, each.content)]}) for each in request.messages]
    return request.model_copy(update={"messages": messages}), versions


def are_the_same(then: dict[str, Version], now: dict[str, Version]) -> bool:
    """Whether each file is known to be as it was."""
    return all(_agree(then.get(name, {}), version, (_DIGEST, *_HEADERS)) for name, version in now.items())


class Versions:
    """The latest that is known of each file: what its host says, or else what it last said."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        links = (link for entry in entries for link in entry.links.items())
        self._latest = {name: version for name, version in links if version.keys() & _HEADERS}

    def hold_for(self, entry: Entry) -> bool:
        return all(_agree(own, self._latest.get(name, {}), _HEADERS) is not False for name, own in entry.links.items())

    def ask_hosts(self, urls: Iterable[str], settings: Settings) -> None:
        if self._latest and (known := dict.fromkeys(url for url in urls if _name(url) in self._latest)):
            log.info("Asking whether linked files have changed (%s in all).", len(known))
            if silent := wait_for(self._ask(known, settings)):
                log.info("Links that have expired or got no reply keep their saved answers (%s in all).", silent)

    async def _ask(self, urls: Iterable[str], settings: Settings) -> int:
        failures, silent = Counter[str](), 0

        async def ask(url: str) -> None:
            nonlocal silent
            host, version = _HOST.split(url)[1], None
            if failures[host] < AT_ONCE:  # one that is down would cost its whole timeout for each link
                try:  # by GET, as a signed URL is good for no other method. The body is not read
                    version = await visit(url, Limits(settings), _version)
                    failures[host] = 0
                except Refused:
                    failures[host] += 1
            if version:
                self._latest[_name(url)] = version
            else:
                silent += 1

        await for_each(ask, urls, AT_ONCE)
        return silent


async def _version(response: httpx2.Response, *_: object) -> Version:
    """Empty for an error, or for the login page to which an expired link may lead."""
    if response.status_code != 200 or "html" in response.headers.get("content-type", "").lower():
        return {}
    return {name: response.headers[name].removeprefix("W/") for name in _HEADERS if name in response.headers}


def _agree(one: Version, other: Version, marks: Iterable[str]) -> bool | None:
    """By the first mark that both have, or None if there is none."""
    return next((one[mark] == other[mark] for mark in marks if mark in one and mark in other), None)


def _name(url: str) -> str:
    """A URL may be signed or hold a password, so the journal has only a digest of it."""
    return hashlib.sha256(url.encode(errors="backslashreplace")).hexdigest()[:32]
