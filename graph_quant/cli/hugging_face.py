"""Loads a Hugging Face model and makes example inputs for it."""

import inspect
from pathlib import Path
from typing import Any

import torch

from graph_quant._support.errors import GraphQuantError, first_line

_SENTENCES = [
    "The ferry left the harbour at dawn, and by noon we could see the cliffs of the north coast.",
    "I wanted to like this film, but the plot wanders and the jokes fall flat.",
    "Please restart the server after you have changed the settings in the second file.",
    "What a wonderful surprise it was to find fresh bread on the table!",
]
_MOST_TOKENS = 256


def _transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise GraphQuantError(
            "a Hugging Face model needs transformers; install graph-quant with its extra [hf]"
        ) from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_model(name: str) -> Any:
    """In float32, as the class that the checkpoint was saved from, without a key-value cache."""
    transformers = _transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        options = {"dtype": torch.float32, "output_loading_info": True}
        model, report = kind.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:
        raise GraphQuantError(
            f"cannot load {name} as a Hugging Face model ({first_line(error)[:160]}); MODEL is "
            "such a name or folder, a .pt2 file, or package.module:factory"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise GraphQuantError(
            f"{name} has no weights for {', '.join(missing[:5])}{' ...' * (len(missing) > 5)} of "
            f"{type(model).__name__}; name the right class under architectures in its config.json"
        )
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "use_cache"):
            module.config.use_cache = False
    return model.eval()


def _has_tokenizer(name: str) -> bool:
    files = ("tokenizer*", "vocab*", "*.model")
    return not Path(name).is_dir() or any(any(Path(name).glob(pattern)) for pattern in files)


def _text_batches(name: str, model: Any, samples: list[str] | None) -> list[dict[str, Any]]:
    limit = min(_MOST_TOKENS, getattr(model.config, "max_position_embeddings", _MOST_TOKENS))
    if not _has_tokenizer(name):
        if samples:
            raise GraphQuantError(f"--data needs a tokenizer, and {name} has none")
        ids = torch.randint(model.config.vocab_size, (1, min(16, limit // 2)))
        return [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]
    try:
        tokenizer = _transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise GraphQuantError(f"cannot load {name}'s tokenizer: {first_line(error)}") from error
    accepted = inspect.signature(model.forward).parameters
    # One sample to a batch, so that no padding counts toward the error.
    encodings = (
        tokenizer(sample, return_tensors="pt", truncation=True, max_length=limit)
        for sample in samples or _SENTENCES
    )
    return [{key: x for key, x in encoding.items() if key in accepted} for encoding in encodings]


def _random_input(model: Any) -> torch.Tensor:
    config, kind = model.config, model.main_input_name
    if kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return torch.randn(1, getattr(config, "num_channels", 3), *sides)
    if kind == "input_features" and hasattr(config, "max_source_positions"):
        return torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions) / 2
    if kind == "input_values":
        return torch.randn(1, 16000)
    raise GraphQuantError(
        f"cannot make an example {kind} for this model; give package.module:factory, a function "
        "that returns (model, example_args)"
    )


def example_batches(
    name: str, model: Any, samples: list[str] | None = None
) -> list[dict[str, Any]]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        if model.main_input_name == "input_ids":
            batches = _text_batches(name, model, samples)
        elif samples:
            raise GraphQuantError(f"--data gives text, but {name} takes {model.main_input_name}")
        else:
            batches = [{model.main_input_name: _random_input(model)}]
        if model.config.is_encoder_decoder:
            for batch in batches:
                ids = batch.get("input_ids", torch.randint(model.config.vocab_size, (1, 8)))
                start = getattr(model.config, "decoder_start_token_id", None) or 0
                batch["decoder_input_ids"] = torch.cat([ids.new_full((1, 1), start), ids[:, :7]], 1)
    return batches
