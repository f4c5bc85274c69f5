"""A model of sentence-transformers: its transformers are quantized, and its small modules kept."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.errors import GraphQuantError, required
from graph_quant.cli.conversions import ADAPTER_CONFIG, merged_with_adapter
from graph_quant.cli.hugging_face import Embed, Embeddings, Pretrained, load_in_float32
from graph_quant.cli.repository import Repository
from graph_quant.eager.layers import saves_adapter_alone
from graph_quant.record import Layer, Summary, byte_count, joined_summaries
from graph_quant_runtime.locks import cached_property

# The class that opens a folder, where that is not its own `model_type`.
_CLASSES = {"ColBERT": "MultiVectorEncoder"}
# Stanford's checkpoints keep their projection among the transformer's weights.
_ORIGINAL_COLBERT = "HF_ColBERT"
_SMALL_MODULE = "it is one of sentence-transformers' own modules"


def is_embedder(repository: Repository) -> bool:
    return repository.file("modules.json") is not None or _is_original_colbert(repository)


def _is_original_colbert(repository: Repository) -> bool:
    config = repository.json("config.json") or {}
    return _ORIGINAL_COLBERT in (config.get("architectures") or ())


def _vectors(model: Any, texts: list[str], task: str | None) -> list[Tensor]:
    """Encodes texts. A late-interaction model gives a matrix for each."""
    options: dict[str, object] = {"task": task} if task else {}
    if type(model).__name__ != _CLASSES["ColBERT"]:
        options["convert_to_tensor"] = True
    encoded = model.encode(texts, show_progress_bar=False, **options)
    return [x.to_dense() for x in encoded]


class SentenceModel(Pretrained):
    """An embedder. `model` is its first transformer; a Router's others take the same settings."""

    def _class(self) -> type:
        library = required("sentence_transformers", f"a folder of {self.name}", "hf")
        settings = self.repository.json("config_sentence_transformers.json") or {}
        default = "ColBERT" if _is_original_colbert(self.repository) else "SentenceTransformer"
        kind = settings.get("model_type") or default
        if not hasattr(library, _CLASSES.get(kind, kind)):
            raise GraphQuantError(
                f"{self.name} is a {kind} model, which sentence-transformers "
                f"{library.__version__} cannot open; upgrade sentence-transformers"
            )
        return getattr(library, _CLASSES.get(kind, kind))

    def _load(self, transformers: ModuleType) -> tuple[nn.Module, list[str]]:
        repository = self.repository
        self._kind = self._class()
        # The library finds some modules' files through a listing, and takes a failed one for empty.
        for module in repository.json("modules.json") or ():
            for name in ("config.json", "sentence_bert_config.json", "tokenizer_config.json"):
                repository.file(Path(module["path"], name).as_posix())
        config = repository.json("config.json")
        if "quantization_config" in (config or {}):
            raise GraphQuantError(f"{self.name} is quantized already; start from the float model")
        self._whole = self._open(repository)
        self.embeds = hasattr(self._whole, "encode")
        self._towers: dict[str, nn.Module] = {}
        for path, module in self._whole.named_modules():
            is_inside_one = path.startswith(tuple(f"{tower}." for tower in self._towers))
            if isinstance(module, transformers.PreTrainedModel) and not is_inside_one:
                self._towers[path] = module
        if not self._towers:
            raise GraphQuantError(f"{self.name} has no transformer, so there is little to quantize")
        first = next(iter(self._towers))
        if any(map(saves_adapter_alone, self._towers.values())):
            return self._merge_adapter(first)
        model = self._towers[first]
        if config is None:
            return model, []
        # The library does not say which weights were missing, so transformers is asked.
        _, mismatch = load_in_float32(type(model), repository, config=model.config)
        return model, mismatch.missing

    def _merge_adapter(self, tower: str) -> tuple[nn.Module, list[str]]:
        if len(self._towers) > 1 or not self.repository.file(ADAPTER_CONFIG):
            raise GraphQuantError(
                f"{self.name} has an adapter in one of its routes; merge that into its model first"
            )
        model, missing = merged_with_adapter(type(self._towers[tower]), self.repository)
        self._towers[tower] = model
        self._whole.set_submodule(tower, model)
        return model, missing

    def _open(self, repository: Repository) -> Any:
        options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}, **repository.options}
        return self._kind(repository.name, **options).eval()

    @cached_property
    def tokenizer(self) -> Any:
        holder = self._whole.get_submodule(next(iter(self._towers)).rpartition(".")[0])
        return holder.tokenizer

    @property
    def whole(self) -> nn.Module:
        model: nn.Module = self._whole
        return model

    def _used_outputs(self, batch: dict[str, object]) -> list[torch.Tensor]:
        return super()._used_outputs(batch)[:1]

    def _small_layers(self) -> list[Layer]:
        towers = tuple(f"{path}." for path in self._towers)
        return [
            Layer(name, "parameters", x.numel(), byte_count([x]), reason=_SMALL_MODULE)
            for name, x in self._whole.named_parameters()
            if x.dim() > 1 and not name.startswith(towers)
        ]

    def save(self, q: nn.Module, folder: Path) -> Summary:
        config = gq.Config(**gq.summary(q).config or {})
        quantized = {
            path: q if tower is self.model else gq.quantize_dynamic(tower, config)
            for path, tower in self._towers.items()
        }
        try:
            for path, tower in quantized.items():
                self._whole.set_submodule(path, tower)
            self._whole.save(str(folder), create_model_card=False)
        finally:
            for path, tower in self._towers.items():
                self._whole.set_submodule(path, tower)
        record = joined_summaries({path: gq.summary(tower) for path, tower in quantized.items()})
        record.layers += self._small_layers()
        return record

    def _tasks(self) -> list[str | None]:
        """Returns the tasks that run other layers or other tokens."""
        routers = [x for x in self._whole.modules() if hasattr(x, "sub_modules")]
        if routers:
            return [*dict.fromkeys(route for router in routers for route in router.sub_modules)]
        return ["query", "document"] if self.loader == _CLASSES["ColBERT"] else [None]

    def reload(self, folder: Path) -> tuple[nn.Module, Embed | None]:
        importlib.import_module("graph_quant.hf")
        saved = self._open(Repository(str(folder), trust_code=self.repository.trust_code))

        def embed(texts: list[str]) -> Embeddings:
            return {
                f"{task or 'sentence'}_embedding": (
                    _vectors(self._whole, texts, task),
                    _vectors(saved, texts, task),
                )
                for task in self._tasks()
            }

        first = saved.get_submodule(next(iter(self._towers)))
        return first, embed if self.embeds else None

    @property
    def loader(self) -> str:
        return str(self._kind.__name__)
