"""The Hugging Face hub: what to ask it for, and what its faults mean."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mistral_serve.errors import SetupError
from mistral_serve.settings import DEFAULT_MODEL, Settings

DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PINNED_REVISIONS = {DEFAULT_MODEL: "68faf511d618ef198fef186659617cfd2eb8e33a"}


class HubError(SetupError):
    """The hub did not give the files, so a copy that was made earlier may have to do."""


@dataclass(frozen=True)
class HubModel:
    """What to ask the hub for."""

    name: str
    revision: str | None
    token: str | None

    @classmethod
    def of(cls, settings: Settings) -> "HubModel":
        name = DEMO_MODEL if settings.model == "demo" else settings.model
        # A secret that was read from a file ends in a line break, which no header may hold.
        token = settings.hf_token.get_secret_value().strip() if settings.hf_token else None
        return cls(name, settings.revision or PINNED_REVISIONS.get(name), token or None)

    def download(self, patterns: list[str]) -> Path:
        """The folder of the hub's cache that then holds these files. Its name is the commit."""
        os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")  # the hub's fast transfer
        from huggingface_hub import snapshot_download

        with self.explaining_errors():
            folder = snapshot_download(
                self.name, revision=self.revision, token=self.token, allow_patterns=patterns, ignore_patterns="*/*"
            )
        return Path(str(folder))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn whatever the hub's client raises about this model into a `SetupError`, and let it wait for nothing."""
        from huggingface_hub import errors

        try:
            with _bounded_waits():
                yield
        except SetupError:
            raise
        except errors.HFValidationError:
            raise SetupError(f"model: {self.name!r} is neither a folder nor a hub id such as {DEMO_MODEL}") from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"revision: {self.name} has no revision {self.revision}") from None
        except Exception as error:  # a proxy's page in place of JSON can raise anything, and Xet raises RuntimeError
            raise HubError(_explain(self.name, error)) from None


def published_files(name: str, commit: str) -> list[str]:
    """All files of a commit, as the last download listed them. A cache that an old client filled has no such list."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(name, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return []


@contextmanager
def _bounded_waits() -> Iterator[None]:
    """The client asks about a repository with no timeout, so a hub that has gone silent would hang a start for good."""
    from huggingface_hub import constants, get_session

    def bound(request: Any) -> None:
        given = request.extensions["timeout"]
        request.extensions["timeout"] = {stage: given[stage] or constants.HF_HUB_ETAG_TIMEOUT for stage in given}

    hooks = get_session().event_hooks["request"]
    hooks.append(bound)
    try:
        yield
    finally:
        hooks.remove(bound)


def _explain(name: str, error: BaseException) -> str:
    import httpx2
    from huggingface_hub import constants

    # Where the hub fails, the client looks in its cache, and reports that miss with the failure as its cause.
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if status in (401, 403):
        return (
            f"model: the hub refused {name} (HTTP {status}), so it is gated, private or misspelt. Accept its terms at "
            f"https://huggingface.co/{name}, and set HF_TOKEN to a read token of that account."
        )
    if status == 404:
        return f"model: there is no folder {name}, and the hub has no such model; check the spelling"
    if isinstance(error, UnicodeEncodeError | httpx2.LocalProtocolError):  # whose own text would show the token
        cause = "the Hugging Face token has a character that no token has; copy it again"
    elif isinstance(error, OSError):
        cause = str(error)
    else:
        cause = f"{constants.ENDPOINT} gave no usable answer ({error!r:.200}); check HF_ENDPOINT and any proxy"
    return f"model: {name} could not be downloaded: {cause}"
