"""Download some of a model's files from the Hugging Face hub, or find them in its cache."""

import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fastcloze.errors import FastclozeError, first_line
from fastcloze.locks import has_locks, lease

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN."


class FetchError(FastclozeError):
    """A model's files could not be had from the hub."""


class NotCachedError(FetchError):
    """The hub cannot be reached, and its cache lacks a file that was asked for."""


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
    from huggingface_hub.utils import tqdm as hub_progress_bar

    # The hub's own switch for its bars is global, so it would change the caller's settings too.
    class Silent(hub_progress_bar):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})

    shows_progress = any("model*" in p or "model-*" in p for p in patterns) and sys.stderr.isatty()
    fetch = partial(
        snapshot_download,
        name,
        revision=revision,
        allow_patterns=patterns,
        ignore_patterns=["*/*"],
        tqdm_class=None if shows_progress else Silent,
    )
    try:
        with _working_locks():
            return Path(fetch())
    except GatedRepoError as error:
        hint = f"Ask for access at https://huggingface.co/{name}, and then {_LOG_IN}"
        raise FastclozeError(f"{name} is gated.", hint) from error
    except Exception as error:
        # After any other failure to connect, the hub's client has tried its cache itself.
        if is_from_proxy := type(error).__name__ == "ProxyError":
            with suppress(LocalEntryNotFoundError):
                return Path(fetch(local_files_only=True))
        is_unreachable = is_from_proxy or isinstance(error, LocalEntryNotFoundError)
        raise (NotCachedError if is_unreachable else FetchError)(
            *_explained(name, error)
        ) from error


def _explained(name: str, error: Exception) -> tuple[str, str]:
    """Return a failure's cause and what to do. The hub's own answer may lie behind the error."""
    answers = (e for e in (error, error.__cause__) if getattr(e, "response", None) is not None)
    answered = next(answers, error)
    cause = f"the proxy said {error}" if type(error).__name__ == "ProxyError" else answered
    hint = (
        "Check the name, the revision and the connection. For an offline machine, run `fastcloze "
        "export MODEL --out DIR` elsewhere and copy DIR."
    )
    if getattr(getattr(answered, "response", None), "status_code", None) in {401, 403}:
        hint += f" If the model is private or gated, {_LOG_IN}"
    return (
        f"{name} is not a folder, and it could not be fetched from the Hugging Face hub "
        f"({first_line(Exception(cause))}).",
        hint,
    )


def _working_locks() -> AbstractContextManager[object]:
    """The hub's client locks each file that it downloads, and fails on a disk with no locks."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    if has_locks(next(folder for folder in (cache, *cache.parents) if folder.exists())):
        return nullcontext()
    from unittest import mock

    return mock.patch("huggingface_hub.utils._fixes.FileLock", lease, create=True)
