"""`generate_batch` on the native loop, where padding and texts that have ended cost nothing."""

import copy
import time

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

# The texts of a group are in memory together.
_GROUP = 32
# They change no result.
_IGNORED = frozenset({"progress_bar", "warmup"})


def _generate_group(
    model: PreTrainedModel, prompts: list[list[int]], config: GenerationConfig
) -> list[list[int]]:
    """The new tokens of each, up to the one that ends it."""
    longest = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (longest - len(x)) + list(x) for x in prompts])
    mask = torch.tensor([[0] * (longest - len(x)) + [1] * len(x) for x in prompts])
    outputs = model.generate(input_ids, attention_mask=mask, generation_config=config)
    ends = (
        model.generation_config.eos_token_id if config.eos_token_id is None else config.eos_token_id
    )
    end_tokens = {ends} if isinstance(ends, int) else set(ends or ())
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
    """A call with the options of the library's own scheduler goes to that one."""
    config = copy.deepcopy(generation_config or model.generation_config)
    if kwargs.get("max_new_tokens") is not None:
        config.max_new_tokens = kwargs["max_new_tokens"]
    has_one_answer = (config.num_beams or 1) == (config.num_return_sequences or 1) == 1
    is_plain = not args and kwargs.keys() <= _IGNORED | {"max_new_tokens"} and all(inputs)
    if (
        not (is_plain and has_one_answer and config.max_new_tokens)
        or model.config.is_encoder_decoder
    ):
        stock = type(model).generate_batch
        return dict(stock(model, inputs, generation_config, *args, **kwargs))

    config.return_dict_in_generate = False
    results = {}
    for first in range(0, len(inputs), _GROUP):
        prompts, start = inputs[first : first + _GROUP], time.perf_counter()
        for index, answer in enumerate(_generate_group(model, prompts, config), first):
            results[f"req_{index}"] = GenerationOutput(
                request_id=f"req_{index}",
                prompt_ids=list(inputs[index]),
                generated_tokens=answer,
                status=RequestStatus.FINISHED,
                created_time=start,
                lifespan=(start, time.perf_counter()),
            )
    return results
