"""A Hugging Face model's files, in a folder or on the Hub.

The libraries take an optional file that they cannot reach for one that does not exist, and then
build another model. So each such file is fetched here first, where a failure is an error.
"""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from graph_quant._support.errors import GraphQuantError, first_line, required

_SETTINGS = """
    config.json generation_config.json tokenizer_config.json chat_template.jinja
    preprocessor_config.json processor_config.json
""".split()


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    trust_code: bool = False

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def options(self) -> dict[str, Any]:
        """For each `from_pretrained`."""
        revision = {"revision": self.revision} if self.revision else {}
        return {"trust_remote_code": self.trust_code, **revision}

    def file(self, name: str) -> Path | None:
        """None only if the model is known to have no such file."""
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
        """On the Hub, only the settings files are asked for."""
        if self.is_local:
            return any(any(Path(self.name).glob(pattern)) for pattern in patterns)
        names = (x for x in _SETTINGS if any(map(Path(x).match, patterns)))
        return any(map(self.file, names))

    def fetch_settings(self) -> None:
        for name in _SETTINGS:
            self.file(name)
