"""`generate_batch` on the native loop, where padding and sequences that have ended cost nothing.

The library's scheduler reads less of a config than `generate` does, and nothing of the model's own
config if it is given another. A call that needs more than the native loop has goes to it.
"""

import time
from typing import Any

import torch
import transformers
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

# The sequences of a group are in memory together.
_GROUP = 32
# These keywords change no result.
_IGNORED = frozenset({"progress_bar", "warmup"})
_NO_SETTINGS = ("transformers_version", "_from_model_config")
# The processors that read no token and no length, with the setting that makes each.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


def _settings_for_generate(
    model: PreTrainedModel, config: GenerationConfig
) -> dict[str, Any] | None:
    """Returns the keywords with which `generate` does as the scheduler would, if there are any."""
    has_one_answer = (config.num_beams or 1) == (config.num_return_sequences or 1) == 1
    is_plain = has_one_answer and not getattr(config, "continuous_batching_config", None)
    make_processors = getattr(model, "_get_logits_processor", None)
    if not is_plain or model.config.is_encoder_decoder or make_processors is None:
        return None
    # Keywords come after the model's own config and the defaults, and None turns a setting off.
    own = model.generation_config.to_diff_dict()
    settings = dict.fromkeys([*own, *_WARPERS.values()])
    for processor in make_processors(config):
        if type(processor) in _WARPERS:
            settings[_WARPERS[type(processor)]] = getattr(config, _WARPERS[type(processor)])
        elif getattr(processor, "supports_continuous_batching", None) is not False:
            return None
    ends = config.eos_token_id
    end_tokens = [x for x in ([ends] if isinstance(ends, int) else ends or ()) if x >= 0]
    return {name: x for name, x in settings.items() if name not in _NO_SETTINGS} | {
        "do_sample": bool(config.do_sample),
        "eos_token_id": end_tokens or None,
        "pad_token_id": 0,
        "num_beams": 1,
        "num_return_sequences": 1,
        "use_cache": True,
    }


def _generate_group(
    model: PreTrainedModel, prompts: list[list[int]], settings: dict[str, Any]
) -> list[list[int]]:
    """Returns the new tokens of each prompt, up to the one that ends it."""
    longest = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (longest - len(x)) + list(x) for x in prompts])
    mask = torch.tensor([[0] * (longest - len(x)) + [1] * len(x) for x in prompts])
    outputs = model.generate(input_ids, attention_mask=mask, **settings)
    end_tokens = set(settings["eos_token_id"] or ())
    answers = []
    for tokens in outputs[:, longest:].tolist():
        last = next((i for i, token in enumerate(tokens) if token in end_tokens), len(tokens))
        answers.append(tokens[: last + 1])
    return answers


def generate_batch(
    model: PreTrainedModel,
    inputs: list[list[int]],
    generation_config: GenerationConfig | None = None,
    *args: object,
    **kwargs: object,
) -> dict[str, GenerationOutput]:
    """Generates for many prompts, as the library's method of that name does."""
    config = generation_config or model.generation_config
    count = kwargs.get("max_new_tokens")
    count = config.max_new_tokens if count is None else count
    is_plain = not args and kwargs.keys() <= _IGNORED | {"max_new_tokens"} and all(inputs)
    has_count = isinstance(count, int) and count > 0
    settings = _settings_for_generate(model, config) if is_plain and has_count else None
    if settings is None:
        stock = type(model).generate_batch
        return dict(stock(model, inputs, generation_config, *args, **kwargs))
    settings["max_new_tokens"] = count
    results = {}
    for first in range(0, len(inputs), _GROUP):
        prompts, start = inputs[first : first + _GROUP], time.perf_counter()
        for index, answer in enumerate(_generate_group(model, prompts, settings), first):
            results[f"req_{index}"] = GenerationOutput(
                request_id=f"req_{index}",
                prompt_ids=list(inputs[index]),
                generated_tokens=answer,
                status=RequestStatus.FINISHED,
                created_time=start,
                lifespan=(start, time.perf_counter()),
            )
    return results
