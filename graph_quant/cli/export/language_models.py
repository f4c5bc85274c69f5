"""The program of a decoder-only language model, from the decoder of a compiled `generate`."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import graph_quant as gq
import graph_quant_runtime as runtime
from graph_quant._support.errors import GraphQuantError
from graph_quant.cli.export.tokenizing import TRIAL_TEXTS, describe_tokenizer
from graph_quant.cli.hugging_face import TOKENIZER_FILES, imported_transformers, load_in_float32
from graph_quant.cli.options import DEFAULT_CONTEXT
from graph_quant.cli.repository import Repository
from graph_quant.quantized_graph.standalone import NoProgram, Standalone
from graph_quant_runtime.generation_options import UNSUPPORTED
from graph_quant_runtime.language_model import LanguageModel, Message
from graph_quant_runtime.program import Interface

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from graph_quant.cli.export import Export

_CHECKED_TOKENS = 8
_PROMPT = " ".join(TRIAL_TEXTS)
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells <b>tomorrow's</b> weather in \u00b0C.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}


def _tokens(model: "PreTrainedModel", prompt: list[int], **options: Any) -> list[int]:
    """Returns the compiled model's new tokens, without the options that the runtime refuses."""
    config = model.generation_config
    neutral = {x: UNSUPPORTED[x] for x in UNSUPPORTED if getattr(config, x, None) is not None}
    ids = torch.tensor([prompt])
    torch.manual_seed(options.pop("seed", 0))
    given = {"attention_mask": torch.ones_like(ids), "use_cache": True, **neutral, **options}
    tokens: list[int] = model.generate(ids, return_dict_in_generate=False, **given)[0].tolist()
    return tokens[len(prompt) :]


def _check_tokens(model: "PreTrainedModel", ours: runtime.Model, interface: Interface) -> None:
    # A compiled recurrent model reads a longer prompt in chunks, which round differently.
    length = 1 if interface["memory_size"] else min(40, interface["context"] // 2)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(interface["readable_tokens"], (length,), generator=generator).tolist()
    count = min(_CHECKED_TOKENS, interface["context"] - length)
    cases: list[dict[str, Any]] = [{"do_sample": False}, {"do_sample": True, "seed": 1}]
    for case in cases:
        options = {"max_new_tokens": count, **case}
        found = ours.generate(prompt, **dict.fromkeys(UNSUPPORTED), **options)
        if [*found] != _tokens(model, prompt, **options):
            raise NoProgram("its program writes other tokens than the compiled model")


def _check_chat(tokenizer: Any, ours: LanguageModel) -> None:
    turns = zip(("system", "user", "assistant", "user"), TRIAL_TEXTS[1:], strict=True)
    messages: list[Message] = [{"role": role, "content": text} for role, text in turns]
    cases = [(messages[1:2], None), (messages[1:], None), (messages, None), (messages[1:], [_TOOL])]
    for chat, tools in cases:
        try:
            expected = tokenizer.apply_chat_template(
                chat, tools=tools, add_generation_prompt=True, return_dict=False
            )
        except Exception:
            # Many templates refuse a system message, or tools.
            expected = None
        try:
            text = ours.template.render(chat, {"tools": tools})
            found = ours.tokenizer.encode(text, add_special_tokens=False).ids
        except GraphQuantError:
            found = None
        if found != expected:
            raise NoProgram("its chat template gives other tokens in the runtime")
    ids = tokenizer.encode(_PROMPT)
    if "".join(ours.tokenizer.pieces(ids)) != tokenizer.decode(ids, skip_special_tokens=True):
        raise NoProgram("its library turns tokens into text in a way that tokenizers does not")


def _check(
    model: "PreTrainedModel", tokenizer: Any, interface: Interface, ours: runtime.Model
) -> None:
    _check_tokens(model, ours, interface)
    if "tokenizer" in interface and ours.tokenize(_PROMPT) != tokenizer.encode(_PROMPT):
        raise NoProgram("its library prepares a text in a way that tokenizers does not")
    if interface.get("chat_templates"):
        _check_chat(tokenizer, ours.part(LanguageModel))


def _describe_text(tokenizer: Any, folder: Path) -> Interface:
    if not (described := describe_tokenizer(tokenizer, folder)):
        return {}
    templates = tokenizer.chat_template or {}
    return described | {
        "chat_templates": templates if isinstance(templates, dict) else {"default": templates},
        "special_tokens": tokenizer.special_tokens_map,
    }


def language_model_export(repository: Repository, context: int | None) -> "Export":
    from graph_quant.hf.loop.caches import longest_window
    from graph_quant.hf.loop.decoders import Decoders

    transformers = imported_transformers()
    model = gq.compile(load_in_float32(transformers.AutoModelForCausalLM, repository)[0])
    _tokens(model, [1, 2], max_new_tokens=2, do_sample=False)
    watched = vars(model)["forward"].attachment(Decoders).first()
    if watched is None:
        notes = [x.partition("because ")[2] for x in gq.summary(model).eager if "own loop" in x]
        raise NoProgram(f"the native loop does not take it: {next(iter(notes), 'it does not run')}")
    own_limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    wanted = min(x for x in (context or DEFAULT_CONTEXT, own_limit) if x and x > 0)
    reached, windows = watched.reach(wanted), watched.usual_windows()
    if any(windows):
        reached = min(reached, watched.decoder.reach_within(windows, 0))
    may_be_longer = reached == wanted and wanted != own_limit
    longer = ", or run graph-quant export with a larger --context" if may_be_longer else ""

    tokenizer = None
    if repository.has_any(TOKENIZER_FILES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            repository.name, **repository.options
        )
    decoder = watched.decoder
    interface = {
        "kind": "language model",
        "labels": [],
        "context": reached,
        "context_advice": f"shorten it{longer}",
        "vocabulary": decoder.vocabulary,
        "longest_token": max(map(len, tokenizer.get_vocab())) if tokenizer else 0,
        "readable_tokens": decoder.readable_tokens,
        "window": longest_window(windows),
        "page_bytes": decoder.page_bytes,
        "memory_size": decoder.memory_size,
        "reuse_prompts": decoder.kept_tokens,
        "generation_config": model.generation_config.to_diff_dict(),
        **_describe_text(tokenizer, Path(repository.name)),
    }
    program, weights = decoder.standalone(reached)
    return Standalone(program, weights, interface), functools.partial(
        _check, model, tokenizer, interface
    )
