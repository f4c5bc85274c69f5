"""Turns transformers' generation options into the decoding loop's rules."""

import logging
import math
import os
import sys
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.sequence import GREEDY, Picking, drafts_by_default


class GenerationOptions(TypedDict, total=False):
    """The options of `generate` and `chat`. All but `seed` mean what they do in transformers."""

    max_new_tokens: int | None
    max_length: int | None
    min_new_tokens: int | None
    min_length: int | None
    do_sample: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    eos_token_id: int | list[int] | None
    suppress_tokens: list[int] | None
    begin_suppress_tokens: list[int] | None
    prompt_lookup_num_tokens: int | None
    # Gives the tokens that a compiled model gives right after `torch.manual_seed(seed)`.
    seed: int | None


# The options that change transformers' tokens and that the loop lacks, with their neutral values.
UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(
        "bad_words_ids constraints dola_layers exponential_decay_length_penalty force_words_ids "
        "forced_bos_token_id forced_eos_token_id max_time sequence_bias stop_strings top_h "
        "watermarking_config".split()
    ),
}
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_FOREVER = sys.maxsize // 2


def _is_count(value: Any) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) < _FOREVER
    )


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and 0 < float(value) < math.inf


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else [*tokens] if isinstance(tokens, list | tuple) else [tokens]


_Check = tuple[Callable[[Any], bool], str]
_COUNT: _Check = _is_count, "an integer of 0 or more"
_SHARE: _Check = lambda x: isinstance(x, Real) and 0 <= float(x) <= 1, "a number from 0 to 1"
_TOKENS: _Check = lambda x: all(map(_is_count, _listed(x))), "a token's id, or a list of them"
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(("max_new_tokens", "max_length", "min_new_tokens", "min_length"), _COUNT),
    **dict.fromkeys(("top_k", "prompt_lookup_num_tokens"), _COUNT),
    **dict.fromkeys(("top_p", "min_p"), _SHARE),
    **dict.fromkeys(("eos_token_id", "suppress_tokens", "begin_suppress_tokens"), _TOKENS),
    "do_sample": (lambda x: isinstance(x, bool | np.bool_), "True or False"),
    "temperature": (_is_positive, "over 0; for the likeliest tokens, pass do_sample=False"),
    "repetition_penalty": (_is_positive, "over 0"),
    "seed": (lambda x: isinstance(x, Integral), "an integer"),
}


def _loop_seed(seed: int | None) -> int:
    """Returns the number that `torch.randint(2**62, (1,))` gives after `torch.manual_seed`."""
    if seed is None:
        return int.from_bytes(os.urandom(8), "little") % 2**62
    # Both use the same Mersenne Twister, and torch seeds it with the low 32 bits.
    high, low = np.random.RandomState(int(seed) % 2**32).randint(2**32, size=2, dtype=np.uint32)
    return (int(high) << 32 | int(low)) % 2**62


class Generation:
    """The options of one call, over the folder's defaults. As in transformers, None is off."""

    def __init__(self, given: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        if unknown := sorted(given.keys() - _CHECKS.keys() - UNSUPPORTED.keys()):
            raise GraphQuantError(
                f"there is no option {unknown[0]}; there are {', '.join(_CHECKS)}"
            )
        self._given = given
        known = {name: x for name, x in defaults.items() if x is not None}
        options = {**_SAMPLING, **known, **given}
        self._options: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
        if not self._options.get("do_sample"):
            self._drop_sampling()
        for name, value in self._options.items():
            self._check(name, value)

    def _drop_sampling(self) -> None:
        for name in _SAMPLING:
            if self._options.pop(name, None) is not None and name in self._given:
                logging.getLogger("graph_quant").warning("%s needs do_sample=True.", name)

    def _check(self, name: str, value: object) -> None:
        origin = "" if name in self._given else ", from the folder's generation config,"
        if name in UNSUPPORTED and value not in (UNSUPPORTED[name], []):
            raise GraphQuantError(
                f"the runtime does not support {name}{origin or ','} which is {value!r}; pass "
                f"{name}=None to do without it, or generate with transformers"
            )
        if name in _CHECKS:
            is_valid, expected = _CHECKS[name]
            require(is_valid(value), f"{name}{origin} is {value!r}, and must be {expected}")

    def final_length(self, prompt_length: int, context: int) -> int:
        """Returns the length at which the sequence ends, unless an end token comes first."""
        options = self._options
        # As in transformers, but the call's own limit goes before the folder's.
        names = [x for x in ("max_new_tokens", "max_length") if x in options]
        name = next((x for x in names if x in self._given), names[0] if names else None)
        if name is None:
            return context
        length = int(options[name]) + (prompt_length if name == "max_new_tokens" else 0)
        require(
            length <= context or name not in self._given,
            f"the prompt has {prompt_length} tokens, and with {name}={options[name]} they pass the "
            f"program's context of {context}; lower that option, or leave it out",
        )
        require(
            length > prompt_length or name == "max_new_tokens",
            f"the prompt has {prompt_length} tokens, and max_length is {length}; pass "
            "max_new_tokens",
        )
        return min(length, context)

    def picking(self, prompt_length: int) -> Picking:
        get = self._options.get
        stops = _listed(get("eos_token_id"))
        least_length = get("min_length", 0)
        if "min_new_tokens" in self._options:
            least_length = prompt_length + self._options["min_new_tokens"]
        hidden = [(token, 0, least_length) for token in stops if least_length]
        hidden += [(token, 0, _FOREVER) for token in _listed(get("suppress_tokens"))]
        at_first = prompt_length, prompt_length + 1
        hidden += [(token, *at_first) for token in _listed(get("begin_suppress_tokens"))]
        settings = [get("repetition_penalty", 1), get("temperature", 1)]
        settings += [get("top_k", 0), get("top_p", 1), get("min_p", 0)]
        return Picking(
            settings=np.array(settings, np.float64),
            hidden=np.array(hidden, np.int64).reshape(-1, 3),
            stops=np.array(stops, np.int64),
            seed=_loop_seed(get("seed")) if get("do_sample") else GREEDY,
            most_drafted=get("prompt_lookup_num_tokens", drafts_by_default()),
        )
