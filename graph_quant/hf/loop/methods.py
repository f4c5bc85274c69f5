"""Puts the native loop in the place of `generate`'s decoding methods.

`generate` looks those up on the model's class. So it runs on a twin of the model, which is of a
subclass and shares the model's attributes. The public `custom_generate` would not do, since it
makes `generate` drop the tokenizer that `stop_strings` needs, and skip its own checks.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedModel
from transformers.utils import ModelOutput

from graph_quant._support.compat import torch_dispatch, torch_modules
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.compiled import CompiledForward, note_own_loop, note_unknown_release
from graph_quant.engine.recorder import is_inside_a_call, is_switched_off
from graph_quant.engine.replay import call_state
from graph_quant.engine.replay.model_guard import is_other_code
from graph_quant.hf.loop.batch import Batch
from graph_quant.hf.loop.beams import BeamSearch
from graph_quant.hf.loop.decoders import Decoders
from graph_quant.hf.loop.request import Request
from graph_quant.hf.loop.sampling import Sampler

_SAMPLE, _BEAMS, _ASSISTED = _METHODS = "_sample", "_beam_search", "_assisted_decoding"
# The native loop calls none of these, so a model must not have its own.
_SKIPPED = (
    *_METHODS,
    "_get_candidate_generator",
    "_get_top_k_continuations",
    "_prefill",
    "_reorder_cache",
    "_update_model_kwargs_for_generation",
)
# The decoding methods' own keywords. The others are for the model's `forward`.
_OWN_KEYWORDS = frozenset(
    "assistant_model assistant_tokenizer generation_config inputs_tensor logits_processor "
    "stopping_criteria streamer synced_gpus".split()
)
# Each of these settings makes assisted decoding take its drafts from elsewhere, or weigh them.
_OTHER_DRAFTS = ("assistant_early_exit", "assistant_ensemble_weight")


def _check_model(model: PreTrainedModel) -> None:
    for name in _SKIPPED:
        own = getattr(type(model), name, None)
        is_stock = own is getattr(GenerationMixin, name, None) and name not in vars(model)
        refuse_unless(is_stock and not (own and is_other_code(own)), f"it has its own {name}")
    is_librarys = not is_other_code(inspect.unwrap(model.prepare_inputs_for_generation))
    is_patched = "prepare_inputs_for_generation" in vars(model)
    refuse_unless(is_librarys and not is_patched, "it has its own prepare_inputs_for_generation")
    refuse_unless(not torch_dispatch.is_autocast_enabled(), "it runs under autocast")
    has_other_device = (
        torch_dispatch.function_mode_count() and torch.get_default_device().type != "cpu"
    )
    refuse_unless(not has_other_device, "the default device is not the CPU")


def _check_method(name: str, request: Request, keywords: dict[str, Any]) -> None:
    config = request.config
    refuse_unless(not keywords.get("synced_gpus"), "it is synchronized with other processes")
    if name == _BEAMS:
        refuse_unless(not (config.do_sample or config.low_memory), "its beams are sampled")
    if name == _ASSISTED:
        has_other_drafts = any(getattr(config, x, None) is not None for x in _OTHER_DRAFTS)
        looks_up = (config.prompt_lookup_num_tokens or 0) > 0 and len(request.prompts) == 1
        refuse_unless(looks_up and not has_other_drafts, "another model drafts for it")


def _prepare(
    name: str, request: Request, keywords: dict[str, Any], stack: contextlib.ExitStack
) -> Batch:
    """Returns the request's batch. A `Refusal` leaves everything unchanged."""
    model = request.model
    forward: CompiledForward = vars(model)["forward"]
    _check_model(model)
    _check_method(name, request, keywords)
    kind = request.kind()
    longest = request.prompts.shape[1] - min(request.paddings)
    watched = forward.attachment(Decoders).get(model, forward, kind, longest)
    caller = stack.enter_context(watched.decoder.steps.joined())
    return Batch(request, kind, watched, caller, functools.partial(note_own_loop, model))


def _decode(
    name: str, current: call_state.Loop, input_ids: Tensor, keywords: dict[str, Any]
) -> Tensor | ModelOutput | None:
    """Runs the native loop, or returns None if the library's own method is to run."""
    if is_switched_off() or is_inside_a_call():
        return None
    with contextlib.ExitStack() as stack:
        try:
            request = Request(
                model=current.model,
                prompts=input_ids,
                processors=keywords["logits_processor"],
                criteria=keywords["stopping_criteria"],
                config=keywords["generation_config"],
                streamer=keywords.get("streamer"),
                arguments={key: x for key, x in keywords.items() if key not in _OWN_KEYWORDS},
                has_callbacks=current.has_callbacks,
                was_given_a_cache=current.was_given_a_cache,
            )
            batch = _prepare(name, request, keywords, stack)
        except Refusal as refusal:
            note_own_loop(current.model, refusal)
            return None
        except (AttributeError, KeyError) as error:
            note_unknown_release(current.model, error)
            return None
        batch.start()
        if name == _BEAMS:
            return BeamSearch(request, batch).run()
        lookup_tokens = request.config.prompt_lookup_num_tokens if name == _ASSISTED else 0
        return Sampler(request, batch, lookup_tokens).run()


def _method(kind: type, name: str) -> Callable[..., object]:
    stock = getattr(kind, name)

    # `generate` reads its signature.
    @functools.wraps(stock)
    def method(twin: PreTrainedModel, input_ids: Tensor, **keywords: object) -> object:
        forward = vars(twin).get("forward")
        if not isinstance(forward, CompiledForward):
            return stock(twin, input_ids, **keywords)
        # A subclass's `generate` may bring callbacks of its own, or get here after it has returned.
        current = call_state.Loop(forward.module, (), keywords)
        outer = call_state.thread.loop
        if outer is not None and outer.model is current.model:
            current.has_callbacks |= outer.has_callbacks
            current.was_given_a_cache = outer.was_given_a_cache
        with call_state.decoding(current):
            result = _decode(name, current, input_ids, keywords)
            return stock(twin, input_ids, **keywords) if result is None else result

    return method


@functools.cache
def _twin_class(kind: type) -> type:
    members: dict[str, object] = {x: _method(kind, x) for x in _METHODS if hasattr(kind, x)}
    members |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), members)


def with_native_loop(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the object to call the class's `generate` on: the model's twin, or the model."""
    if torch_modules.has_forward_hooks(model) or any(torch_modules.global_forward_hooks()):
        # They must be given the model itself.
        note_own_loop(model, "it has hooks")
        return model
    if not hasattr(model, _SAMPLE):
        note_unknown_release(model, AttributeError(_SAMPLE))
    kind: type = type(model)
    twin: PreTrainedModel = object.__new__(_twin_class(kind))
    object.__setattr__(twin, "__dict__", vars(model))
    return twin
