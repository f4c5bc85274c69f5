"""Loads a Hugging Face model with what belongs to it, and saves them as a folder."""

import contextlib
import functools
import importlib
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from graph_quant._support.errors import GraphQuantError, first_line, required
from graph_quant.analysis.metrics import named_tensors

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_PROCESSOR_FILES = ("*processor_config.json",)


def _transformers() -> Any:
    transformers = required("transformers", "a Hugging Face model", "hf")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _json_file(name: str, file: str) -> Any:
    with contextlib.suppress(OSError, TypeError, ValueError):
        return json.loads(Path(_transformers().utils.cached_file(name, file)).read_bytes())
    return None


def _from_pretrained(kind: Any, name: Any, **options: Any) -> tuple[Any, list[str]]:
    """In float32, and with the names of the weights that the checkpoint lacks."""
    model, report = kind.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False, **options
    )
    return model.eval(), sorted(report["missing_keys"])


class Pretrained:
    """A model of the class that its checkpoint was saved from."""

    def __init__(self, name: str) -> None:
        self.name, transformers = name, _transformers()
        try:
            self.model, self._missing = self._load(transformers)
        except GraphQuantError:
            raise
        except Exception as error:
            raise GraphQuantError(
                f"cannot load {name} as a Hugging Face model ({first_line(error)[:160]}); MODEL is "
                "such a name or folder, a TorchScript or .pt2 file, or package.module:factory"
            ) from error

    def _load(self, transformers: Any) -> tuple[Any, list[str]]:
        config = transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise GraphQuantError(f"{self.name} is quantized already; start from the float model")
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        return _from_pretrained(kind, self.name)

    def _part(self, kind: str, files: tuple[str, ...], is_needed: bool) -> Any:
        """transformers makes an empty tokenizer for a folder that has none."""
        folder = Path(self.name)
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in files):
            return None
        try:
            if kind == "AutoTokenizer" and not folder.is_dir() and not is_needed:
                _transformers().utils.cached_file(self.name, "tokenizer_config.json")
            return getattr(_transformers(), kind).from_pretrained(
                self.name, trust_remote_code=False
            )
        except Exception as error:
            if not is_needed:
                return None
            raise GraphQuantError(
                f"{kind} cannot load from {self.name}: {first_line(error)}"
            ) from error

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._part(
            "AutoTokenizer", _TOKENIZER_FILES, self.model.main_input_name == "input_ids"
        )

    @functools.cached_property
    def image_processor(self) -> Any:
        is_needed = self.model.main_input_name == "pixel_values"
        return self._part("AutoImageProcessor", _PROCESSOR_FILES, is_needed)

    @functools.cached_property
    def feature_extractor(self) -> Any:
        is_needed = self.model.main_input_name in ("input_features", "input_values")
        return self._part("AutoFeatureExtractor", _PROCESSOR_FILES, True) if is_needed else None

    def drop_cache(self) -> None:
        """For a graph, which would return it."""
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False

    def _used_outputs(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        return [*named_tensors(self.model(**batch)).values()]

    def _is_unaffected(self, batch: dict[str, Any]) -> bool:
        """Whether the missing weights' layers all run, and spoiling the weights changes nothing."""
        state = self.model.state_dict()
        owners = {self.model.get_submodule(name.rpartition(".")[0]) for name in self._missing}
        idle = owners.copy()
        with contextlib.ExitStack() as undo:
            for owner in owners:
                undo.enter_context(owner.register_forward_hook(lambda x, *_: idle.discard(x)))
            expected = self._used_outputs(batch)
            for x in {state[name].data_ptr(): state[name] for name in self._missing}.values():
                undo.callback(x.copy_, x.nan_to_num())
                x.fill_(torch.nan) if x.is_floating_point() else x.bitwise_not_()
            with contextlib.suppress(IndexError, RuntimeError):
                return not idle and all(map(torch.equal, expected, self._used_outputs(batch)))
        return False

    @torch.no_grad()
    def check_weights(self, batch: dict[str, Any]) -> None:
        if not self._missing:
            return
        names = ", ".join(self._missing[:5]) + " ..." * (len(self._missing) > 5)
        lack = f"{self.name} has no weights for {names} of {type(self.model).__name__}"
        if not self._is_unaffected(batch):
            raise GraphQuantError(
                f"{lack}; name the right class under architectures in its config.json"
            )
        logging.getLogger("graph_quant").warning("%s. They do not change its outputs.", lack)

    def save(self, q: Any, folder: Path) -> None:
        q.save_pretrained(folder)
        has_images = self.model.main_input_name == "pixel_values" or hasattr(
            q.config, "vision_config"
        )
        found = (
            self.tokenizer,
            self.feature_extractor,
            self.image_processor if has_images else None,
        )
        parts = [part for part in found if part is not None]
        # A processor joins its parts, and may have settings of its own.
        joined = self._part("AutoProcessor", _PROCESSOR_FILES, False) if len(parts) > 1 else None
        for part in parts if joined is None else [*parts, joined]:
            part.save_pretrained(folder)

    def reload(self, folder: Path) -> tuple[Any, Callable[[list[str]], Any] | None]:
        """The model, and for an embedder a function from texts to the float and the new vectors."""
        importlib.import_module("graph_quant.hf")
        return _from_pretrained(type(self.model), folder)[0], None

    @property
    def loader(self) -> str:
        return f"{type(self.model).__name__}.from_pretrained"


class SentenceModel(Pretrained):
    """Its transformer is quantized, and its pooling and other small modules are kept."""

    def _load(self, transformers: Any) -> tuple[Any, list[str]]:
        library = required("sentence_transformers", f"a folder of {self.name}", "hf")
        settings = _json_file(self.name, "config_sentence_transformers.json") or {}
        self._kind = getattr(library, settings.get("model_type", "SentenceTransformer"))
        config = _json_file(self.name, "config.json")
        if "quantization_config" in (config or {}):
            raise GraphQuantError(f"{self.name} is quantized already; start from the float model")
        self._whole = self._open(self.name)
        if (model := self._whole.transformers_model) is None:
            raise GraphQuantError(f"{self.name} has no transformer, so there is little to quantize")
        if config is None:
            return model, []
        return model, _from_pretrained(type(model), self.name, config=model.config)[1]

    def _open(self, name: Any) -> Any:
        return self._kind(str(name), device="cpu", model_kwargs={"dtype": torch.float32}).eval()

    @functools.cached_property
    def tokenizer(self) -> Any:
        return self._whole.tokenizer

    def _used_outputs(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        return super()._used_outputs(batch)[:1]

    def save(self, q: Any, folder: Path) -> None:
        path = next(name for name, x in self._whole.named_modules() if x is self.model)
        self._whole.set_submodule(path, q)
        try:
            self._whole.save(str(folder), create_model_card=False)
        finally:
            self._whole.set_submodule(path, self.model)

    def reload(self, folder: Path) -> tuple[Any, Callable[[list[str]], Any] | None]:
        importlib.import_module("graph_quant.hf")
        pair = (self._whole, self._open(folder))

        def embed(texts: list[str]) -> Any:
            options = {"convert_to_tensor": True, "show_progress_bar": False}
            return [model.encode(texts, **options).to_dense() for model in pair]

        return pair[1].transformers_model, embed if hasattr(self._whole, "encode") else None

    @property
    def loader(self) -> str:
        return str(self._kind.__name__)


def load_pretrained(name: str, is_for_folder: bool) -> Pretrained:
    has_modules = is_for_folder and _json_file(name, "modules.json")
    return SentenceModel(name) if has_modules else Pretrained(name)
