"""Sources that first become a plain float model: a PEFT adapter, and a GGUF file."""

from types import ModuleType
from typing import TYPE_CHECKING

import torch

from graph_quant._support.errors import GraphQuantError, first_line, required
from graph_quant.cli.hugging_face import TOKENIZER_FILES, Pretrained, float_config, load_in_float32
from graph_quant.cli.repository import Repository

if TYPE_CHECKING:
    from transformers import PreTrainedModel

ADAPTER_CONFIG = "adapter_config.json"
# By an adapter's task, the class of transformers that loads its base model.
_LOADERS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
_MOST_MERGING_ERROR = 1e-3


def _untie_if_changed(model: "PreTrainedModel") -> None:
    """Unties the head from the table if an adapter has trained one, so that both are saved."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if head is not None and head.weight.data_ptr() != table.weight.data_ptr():
        model.config.get_text_config(decoder=True).tie_word_embeddings = False
        model.config.tie_word_embeddings = False
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


@torch.no_grad()
def _trial_output(model: "PreTrainedModel") -> torch.Tensor:
    """Returns the first output on a few tokens, or zero for a model that reads something else."""
    if model.main_input_name != "input_ids":
        return torch.zeros(())
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    output: torch.Tensor = model(**dict.fromkeys(names, torch.arange(1, 9)[None]))[0]
    return output


def _base_of(adapter: Repository) -> Repository:
    if adapter.file("config.json"):
        return adapter
    settings = adapter.json(ADAPTER_CONFIG)
    if not settings.get("base_model_name_or_path"):
        raise GraphQuantError(
            f"the adapter in {adapter.name} names no base model; set base_model_name_or_path in "
            f"its {ADAPTER_CONFIG}"
        )
    name = settings["base_model_name_or_path"]
    return Repository(name, settings.get("revision"), trust_code=adapter.trust_code)


def merged_with_adapter(
    kind: "type[PreTrainedModel]", adapter: Repository, vocabulary: int = 0
) -> tuple["PreTrainedModel", list[str]]:
    """Loads the adapter's base model as `kind`, and adds the adapter to its weights.

    It also returns the weights that neither has. `vocabulary` is that of the adapter's tokenizer.
    """
    peft = required("peft", f"the adapter in {adapter.name}", "convert")
    base, mismatch = load_in_float32(kind, _base_of(adapter))
    try:
        if vocabulary and vocabulary > base.get_input_embeddings().num_embeddings:
            base.resize_token_embeddings(vocabulary)
        # transformers has put the adapter on already, if the two share a folder.
        vars(base).pop("peft_config", None)
        base._hf_peft_config_loaded = False
        peft_model = peft.PeftModel.from_pretrained(base, adapter.name, revision=adapter.revision)
        trained = [f"{name}." for name, x in base.named_modules() if hasattr(x, "modules_to_save")]
        expected = _trial_output(peft_model.eval())
        model = peft_model.merge_and_unload(safe_merge=True)
        # Merging into one of two tied weights changes the other too.
        if (_trial_output(model) - expected).norm() > _MOST_MERGING_ERROR * expected.norm():
            raise ValueError("the merged weights give other outputs than the adapter does")
    except Exception as error:
        raise GraphQuantError(
            f"the adapter in {adapter.name} cannot be merged into its base model "
            f"({first_line(error)[:200]}); quantize the base model, and load the adapter onto that"
        ) from error
    _untie_if_changed(model)
    return model, [name for name in mismatch.missing if not name.startswith(tuple(trained))]


class AdaptedModel(Pretrained):
    """A base model with an adapter merged into it."""

    def _load(self, transformers: ModuleType) -> tuple["PreTrainedModel", list[str]]:
        adapter = self.repository
        config = float_config(_base_of(adapter))
        settings = adapter.json(ADAPTER_CONFIG)
        trained_as = (settings.get("auto_mapping") or {}).get("base_model_class", "")
        loader = getattr(transformers, _LOADERS.get(settings.get("task_type"), trained_as), None)
        self._kind = loader or self._class_of(config, transformers) or transformers.AutoModel
        vocabulary = 0
        if adapter.has_any(TOKENIZER_FILES):
            words = transformers.AutoTokenizer.from_pretrained(adapter.name, **adapter.options)
            vocabulary = len(words)
        return merged_with_adapter(self._kind, adapter, vocabulary)

    def _source_of(self, files: tuple[str, ...]) -> Repository:
        return self.repository if self.repository.has_any(files) else _base_of(self.repository)


class GgufModel(Pretrained):
    """The dequantized weights of a GGUF file."""

    def _load(self, transformers: ModuleType) -> tuple["PreTrainedModel", list[str]]:
        for package in ("gguf", "accelerate"):
            required(package, "a GGUF file", "convert")
        config = transformers.AutoConfig.from_pretrained(self.name, **self.repository.options)
        task = "SEQ_2_SEQ_LM" if config.is_encoder_decoder else "CAUSAL_LM"
        loader = getattr(transformers, _LOADERS[task])
        # An older transformers always dequantizes.
        options = {}
        if hasattr(transformers, "GgufConfig"):
            options["quantization_config"] = transformers.GgufConfig(dequantize=True)
        model, mismatch = load_in_float32(loader, self.repository, **options)
        self._kind = type(model)
        return model, mismatch.missing
