"""Saves a decoder with its key-value cache as flat tensors, and generates from the file alone.

    python examples/generate_text.py save HuggingFaceTB/SmolLM2-135M-Instruct decoder.pt
    python examples/generate_text.py run decoder.pt "The capital of France is"

`run` needs the file and the tokenizer saved beside it, and never imports transformers.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graph_quant as gq


class FlatCacheDecoder(nn.Module):
    """(new tokens, cache) to (the last logits, the longer cache).

    The cache has each layer's keys, then its values, as (batch, heads, length, size).
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        from transformers import DynamicCache

        past = DynamicCache()
        for layer in range(len(cache) // 2):
            past.update(cache[2 * layer], cache[2 * layer + 1], layer)
        output = self.model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1], flatten(past)


def flatten(cache: Any) -> list[Tensor]:
    return [tensor for keys, values, *_ in cache for tensor in (keys, values)]


def save_decoder(model: Any, file: Path) -> None:
    tokens = torch.ones(1, 3, dtype=torch.int64)
    with torch.no_grad():
        cache = flatten(model(tokens.repeat(1, 2), use_cache=True).past_key_values)
    decoder = gq.quantize(FlatCacheDecoder(model), (tokens, cache))
    # Buffers are saved too, so the file can say what an empty cache looks like.
    decoder.register_buffer("empty_cache", torch.stack(cache)[:, :, :, :0].clone())
    gq.save(decoder, file)


def generate(decoder: Any, prompt: list[int], count: int) -> list[int]:
    """Greedy decoding."""
    tokens, new, cache = list(prompt), prompt, list(decoder.empty_cache)
    for _ in range(count):
        logits, cache = decoder(torch.tensor([new]), cache)
        new = [int(logits.argmax())]
        tokens += new
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    save, run = commands.add_parser("save"), commands.add_parser("run")
    save.add_argument("model")
    for command in (save, run):
        command.add_argument("file", type=Path)
    run.add_argument("prompt")
    run.add_argument("--tokens", type=int, default=20)
    options = parser.parse_args()
    tokenizer_file = str(options.file.with_suffix(".tokenizer.json"))
    if options.command == "save":
        from transformers import AutoModelForCausalLM, AutoTokenizer

        save_decoder(AutoModelForCausalLM.from_pretrained(options.model).float(), options.file)
        AutoTokenizer.from_pretrained(options.model).backend_tokenizer.save(tokenizer_file)
    else:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(tokenizer_file)
        prompt = tokenizer.encode(options.prompt).ids
        print(tokenizer.decode(generate(gq.load(options.file), prompt, options.tokens)))


if __name__ == "__main__":
    main()
