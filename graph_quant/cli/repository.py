"""A Hugging Face model's files, in a folder or on the Hub.

The libraries take an optional file that they cannot reach for one that does not exist, and then
build another model or an empty tokenizer. Here such a failure is an error.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import unquote

from graph_quant._support.errors import GraphQuantError, first_line, required

_FILE_ADDRESS = re.compile(r"/(?P<name>[^/]+(/[^/]+)?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_SETTINGS = ("tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


@contextlib.contextmanager
def refusing_unserved_files() -> Iterator[None]:
    """Raises after a block in which a library asked the Hub for a file, and got no answer."""
    hub = required("huggingface_hub", "a Hugging Face model", "hf")
    # The class is patched, since the library makes a new client after a failed connection.
    client = type(hub.get_session())
    send = client.send
    statuses: dict[str, int | None] = {}

    def send_and_note(session: object, request: Any, **options: object) -> Any:
        address = request.url.raw_path.decode().partition("?")[0]
        statuses[address] = None
        response = send(session, request, **options)
        statuses[address] = response.status_code
        return response

    try:
        with mock.patch.object(client, "send", send_and_note):
            yield
    finally:
        # Also in place of the library's own error, which would be about something else.
        for address, status in statuses.items():
            asked = _FILE_ADDRESS.search(address)
            if asked and status != HTTPStatus.NOT_FOUND:
                name, revision, file = map(unquote, asked.group("name", "revision", "file"))
                _check_served(name, revision, file, status)


def _check_served(name: str, revision: str, file: str, status: int | None) -> None:
    """Raises unless the cache has the file, or remembers that it does not exist."""
    hub = required("huggingface_hub", "a Hugging Face model", "hf")
    if hub.try_to_load_from_cache(name, file, revision=revision) is None:
        raise GraphQuantError(
            f"the Hub did not serve {file} of {name} ({status or 'no answer'}); try again, "
            "or name a folder"
        )


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    trust_code: bool = False
    # The name of the file in it that holds the whole model, if that is a GGUF file.
    gguf_file: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for each `from_pretrained`."""
        revision = {"revision": self.revision} if self.revision else {}
        gguf = {"gguf_file": self.gguf_file} if self.gguf_file else {}
        return {"trust_remote_code": self.trust_code, **revision, **gguf}

    def file(self, name: str) -> Path | None:
        """Returns a file's path, or None only if the model is known to have no such file."""
        if self.is_local:
            path = Path(self.name, name)
            return path if path.is_file() else None
        hub = required("huggingface_hub", "a Hugging Face model", "hf")
        try:
            return Path(hub.hf_hub_download(self.name, name, revision=self.revision))
        except hub.errors.LocalEntryNotFoundError as error:
            # A mirror says so without the header that the library looks for.
            response = getattr(error.__cause__, "response", None)
            if response is not None and response.status_code == HTTPStatus.NOT_FOUND:
                return None
            # The cache also remembers the files that do not exist.
            if hub.try_to_load_from_cache(self.name, name, revision=self.revision) is not None:
                return None
            # Offline, the cache is the model. It may still hold just a part of an embedder.
            if hub.constants.HF_HUB_OFFLINE and name != "modules.json":
                return None
            raise GraphQuantError(
                f"cannot tell whether {self.name} has a {name}, as the Hub does not answer "
                f"({first_line(error.__cause__ or error)[:120]}); try again, or name a folder"
            ) from error
        except hub.errors.EntryNotFoundError:
            return None

    def json(self, name: str) -> Any:
        path = self.file(name)
        try:
            return path and json.loads(path.read_bytes())
        except ValueError as error:
            raise GraphQuantError(f"{path} is not valid JSON ({error}); repair it") from None

    def has_any(self, patterns: tuple[str, ...]) -> bool:
        """Whether a file matches a pattern. On the Hub, only the settings files are asked for."""
        if self.is_local:
            return any(any(Path(self.name).glob(pattern)) for pattern in patterns)
        names = (x for x in _SETTINGS if any(map(Path(x).match, patterns)))
        return any(map(self.file, names))
