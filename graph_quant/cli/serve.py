"""Opens a folder that has no program for the server, through the libraries."""

import argparse
import importlib
import logging

import torch

from graph_quant._support.errors import GraphQuantError, required
from graph_quant.cli.hugging_face import imported_transformers, naming_load_errors
from graph_quant.cli.repository import Repository
from graph_quant_runtime.server.backends import Scorer, Writer


def open_backend(folder: str, options: argparse.Namespace) -> Writer | Scorer:
    transformers = imported_transformers()
    serving = importlib.import_module("graph_quant.hf.serving")
    from graph_quant.hf.config import is_ours

    repository = Repository(folder, trust_code=options.trust_code)
    config = repository.json("config.json")
    if not is_ours(config):
        raise GraphQuantError(
            f"{folder} holds no model that graph-quant quantized; write one with "
            "`graph-quant quantize MODEL -o FOLDER/`"
        )
    logging.getLogger("graph_quant").warning(
        "%s has no program, so it is served through transformers. graph-quant export may add one.",
        folder,
    )
    if options.threads:
        torch.set_num_threads(options.threads)
    name = next(iter(config.get("architectures") or ()), "")
    settings = repository.json("config_sentence_transformers.json") or {}
    is_reranker = settings.get("model_type") == "CrossEncoder" or "SequenceClassification" in name
    with naming_load_errors(folder):
        if is_reranker or repository.file("modules.json"):
            library = required("sentence_transformers", f"serving {folder}", "hf")
            kind = library.CrossEncoder if is_reranker else library.SentenceTransformer
            return serving.LibraryScorer(kind(folder, device="cpu", **repository.options))
        if config.get("is_encoder_decoder") or not any(x in name for x in ("LM", "Generation")):
            raise GraphQuantError(
                f"{folder} is a {name}, and the server has routes only for decoder-only language "
                "models, embedders and rerankers"
            )
        has_images = "vision_config" in config
        loaders = ("ImageTextToText", "Processor") if has_images else ("CausalLM", "Tokenizer")
        model, processor = (
            getattr(transformers, loader).from_pretrained(folder, **repository.options)
            for loader in (f"AutoModelFor{loaders[0]}", f"Auto{loaders[1]}")
        )
    return serving.LibraryWriter(model, processor)
