"""Answers each line of standard input, and remembers the conversation.

python examples/chat.py
"""

import argparse
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import graph_quant as gq
from graph_quant.hf import QuantizationConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=200, help="the most in one answer")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    # Each layer is quantized as it loads, so the float model is never in memory.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, quantization_config=QuantizationConfig(), dtype="float32"
    )
    # Each turn then computes only its new tokens.
    gq.compile(model, gq.Config(reuse_prompts=8192))

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    messages = []
    print("Type a message; Ctrl-D ends. The first answer waits for compiling.", file=sys.stderr)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**prompt, max_new_tokens=options.tokens, streamer=streamer)
        answer = tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
