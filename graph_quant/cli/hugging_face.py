"""Loads a Hugging Face model with what belongs to it, and saves them as a folder."""

import contextlib
import importlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from graph_quant._support.errors import GraphQuantError, first_few, first_line, required
from graph_quant._support.version import transformers_problem
from graph_quant.capture.call import named_tensors
from graph_quant.cli.repository import Repository, refusing_unserved_files
from graph_quant.eager.summary import current_summary
from graph_quant.record import Summary
from graph_quant_runtime.locks import cached_property

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model")
_PROCESSOR_FILES = ("*processor_config.json",)
_TRUST = "if you trust its author, pass --trust-code"
_NAME_THE_CLASS = "name the right class under architectures in its config.json"

# An embedder's float and quantized vectors, by a name for each kind of them.
Embeddings = dict[str, tuple[list[torch.Tensor], list[torch.Tensor]]]
Embed = Callable[[list[str]], Embeddings]


def imported_transformers() -> ModuleType:
    transformers = required("transformers", "a Hugging Face model", "hf")
    if problem := transformers_problem():
        raise GraphQuantError(f"{problem}; upgrade transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


class Mismatch(NamedTuple):
    """The weights that a checkpoint lacks, and those that its class has no place for."""

    missing: list[str]
    unexpected: list[str]


def float_config(repository: Repository) -> "PretrainedConfig":
    config = imported_transformers().AutoConfig.from_pretrained(
        repository.name, **repository.options
    )
    if getattr(config, "quantization_config", None):
        raise GraphQuantError(f"{repository.name} is quantized already; start from the float model")
    return config


def load_in_float32(
    kind: "type[PreTrainedModel]", repository: Repository, **options: object
) -> tuple["PreTrainedModel", Mismatch]:
    options |= {"dtype": torch.float32, "output_loading_info": True, **repository.options}
    model, report = kind.from_pretrained(repository.name, **options)
    return model.eval(), Mismatch(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))


class Pretrained:
    """A model of the class that its checkpoint was saved from."""

    # Whether `reload` also gives a way to embed texts.
    embeds = False

    def __init__(self, repository: Repository) -> None:
        self.repository, self.name = repository, repository.name
        transformers = imported_transformers()
        with refusing_unserved_files():
            self.model, self._missing = self._load(transformers)

    def _class_of(
        self, config: "PretrainedConfig", transformers: ModuleType
    ) -> "type[PreTrainedModel] | None":
        """Returns the class that the config names, if it names one."""
        if not config.architectures:
            return None
        wanted = config.architectures[0]
        own_code = getattr(config, "auto_map", {}).items()
        loaders = [auto for auto, path in own_code if str(path).endswith(f".{wanted}")]
        if loaders and self.repository.trust_code:
            return getattr(transformers, loaders[0])
        if hasattr(transformers, wanted):
            return getattr(transformers, wanted)
        way_out = _TRUST if loaders else f"upgrade transformers, or {_NAME_THE_CLASS}"
        raise GraphQuantError(f"{self.name} is a {wanted}, which transformers lacks; {way_out}")

    def _load(self, transformers: ModuleType) -> tuple["PreTrainedModel", list[str]]:
        named = self._class_of(float_config(self.repository), transformers)
        self._kind = named or transformers.AutoModel
        model, mismatch = load_in_float32(self._kind, self.repository)
        if named is None and mismatch.unexpected:
            raise GraphQuantError(
                f"{self.name} has weights that {type(model).__name__} would drop, such as "
                f"{mismatch.unexpected[0]}; {_NAME_THE_CLASS}"
            )
        return model, mismatch.missing

    @property
    def whole(self) -> torch.nn.Module:
        """All that a folder would hold."""
        model: torch.nn.Module = self.model
        return model

    @property
    def has_classes(self) -> bool:
        """Whether its logits, if it has any, are one distribution's."""
        task = getattr(self.model.config, "problem_type", None)
        return task not in ("regression", "multi_label_classification")

    def _source_of(self, files: tuple[str, ...]) -> Repository:
        """Returns the repository of the tokenizer or the processor that has such files."""
        return self.repository

    def _part(self, kind: str, files: tuple[str, ...], *, is_needed: bool) -> Any:
        """Loads a tokenizer or processor that has files. transformers would make an empty one."""
        source = self._source_of(files)
        # On the Hub, an old tokenizer has a vocabulary and no settings.
        may_exist = is_needed and (source.gguf_file or not source.is_local)
        if not (may_exist or source.has_any(files)):
            return None
        with refusing_unserved_files():
            try:
                loader = getattr(imported_transformers(), kind)
                return loader.from_pretrained(source.name, **source.options)
            except Exception as error:
                # A processor's settings do not say of which kind it is. A tokenizer's files do.
                if not is_needed and kind != "AutoTokenizer":
                    return None
                raise GraphQuantError(
                    f"{kind} cannot load from {source.name}: {first_line(error)}"
                ) from error

    @cached_property
    def tokenizer(self) -> Any:
        is_needed = self.model.main_input_name == "input_ids"
        tokenizer = self._part("AutoTokenizer", TOKENIZER_FILES, is_needed=is_needed)
        if tokenizer is not None and set(tokenizer.get_vocab()) <= set(
            tokenizer.all_special_tokens
        ):
            raise GraphQuantError(
                f"the tokenizer of {self.name} knows no word; add its tokenizer.json or vocabulary"
            )
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        is_needed = self.model.main_input_name == "pixel_values"
        return self._part("AutoImageProcessor", _PROCESSOR_FILES, is_needed=is_needed)

    @cached_property
    def feature_extractor(self) -> Any:
        if self.model.main_input_name not in ("input_features", "input_values"):
            return None
        return self._part("AutoFeatureExtractor", _PROCESSOR_FILES, is_needed=True)

    def drop_cache(self) -> None:
        """Turns off the KV cache, which a graph would return."""
        for module in self.model.modules():
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False

    def _used_outputs(self, batch: dict[str, object]) -> list[torch.Tensor]:
        return [*named_tensors(self.model(**batch)).values()]

    def _is_unaffected(self, batch: dict[str, object]) -> bool:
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
                if x.is_floating_point():
                    x.fill_(torch.nan)
                else:
                    x.bitwise_not_()
            with contextlib.suppress(IndexError, RuntimeError):
                return not idle and all(map(torch.equal, expected, self._used_outputs(batch)))
        return False

    @torch.no_grad()
    def check_weights(self, batch: dict[str, object]) -> None:
        if not self._missing:
            return
        names = first_few(self._missing, 5)
        lack = f"{self.name} has no weights for {names} of {type(self.model).__name__}"
        if not self._is_unaffected(batch):
            raise GraphQuantError(f"{lack}; {_NAME_THE_CLASS}")
        logging.getLogger("graph_quant").warning("%s. They do not change its outputs.", lack)

    def save(self, q: "PreTrainedModel", folder: Path) -> Summary:
        """Saves `q` with its tokenizer and processors, and returns the summary of all it saved."""
        q.save_pretrained(folder)
        parts = [self.tokenizer, self.feature_extractor]
        if self.model.main_input_name == "pixel_values" or hasattr(q.config, "vision_config"):
            parts.append(self.image_processor)
        # A processor joins its parts, and may have settings of its own.
        if sum(part is not None for part in parts) > 1:
            parts.append(self._part("AutoProcessor", _PROCESSOR_FILES, is_needed=False))
        for part in parts:
            if part is not None:
                part.save_pretrained(folder)
        return current_summary(q)

    def reload(self, folder: Path) -> tuple["PreTrainedModel", Embed | None]:
        importlib.import_module("graph_quant.hf")
        saved = Repository(str(folder), trust_code=self.repository.trust_code)
        return load_in_float32(self._kind, saved)[0], None

    @property
    def loader(self) -> str:
        return f"{self._kind.__name__}.from_pretrained"


@contextlib.contextmanager
def naming_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except GraphQuantError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise GraphQuantError(f"{name} brings code of its own; {_TRUST}") from error
        raise GraphQuantError(
            f"cannot load {name} as a Hugging Face model ({first_line(error)[:160]}); MODEL is "
            "such a name or folder, a TorchScript or .pt2 file, or package.module:factory"
        ) from error
