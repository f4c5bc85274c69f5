"""Writes the stored programs that every later runtime must run. Run it once a program version.

The tests of exporting build their models with these functions too.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from torch import Tensor, nn

import graph_quant as gq
import graph_quant.hf
import graph_quant_runtime as runtime
from graph_quant.cli.export import add_program
from graph_quant.files.programs import PROGRAM_VERSION

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures" / "programs"
TEXTS = ["a good film", "the film was bad .", "bad"]
MESSAGES = [{"role": "user", "content": "Is the café good?"}]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n"
    "{% if message.role not in ['system', 'user', 'assistant'] %}\n"
    "{{ raise_exception('no such role') }}{% endif %}\n"
    "{{ message.role[0] }}: {% generation %}{{ message.content }}{% endgeneration %}\n\n"
    "{% endfor %}\n"
    "{% if tools %}{{ tools | tojson }}{% endif %}\n"
    "{% if add_generation_prompt %}a:{% endif %}"
)
ROWS = np.sin(np.arange(3 * 5 * 32, dtype=np.float32)).reshape(3, 5, 32)
_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    # The library's own is so small that attention would be all but even.
    "initializer_range": 0.15,
}


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix, self.memory = nn.Conv1d(32, 32, 3, padding=1), nn.LSTM(32, 32, batch_first=True)
        self.head = nn.Linear(32, 16)

    def forward(self, x: Tensor, scale: float = 2.0) -> dict[str, Tensor]:
        states, _ = self.memory(self.mix(x.mT).relu().mT)
        return {"tags": (scale * self.head(states)).softmax(-1), "last": states[:, -1]}


def save_encoder(folder: Path, class_name: str = "BertModel", **settings: Any) -> str:
    """Saves a float BERT and its tokenizer, which take up to 24 tokens."""
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] the a film was good bad far . :".split()
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=24).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(words), max_position_embeddings=24, **_SIZES, **settings
    )
    getattr(transformers, class_name)(config).save_pretrained(folder)
    return str(folder)


def byte_tokenizer() -> Any:
    """Returns a tokenizer with a token for each byte, so that most characters take several."""
    pieces = ["<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def quantized(model: Any, **settings: Any) -> Any:
    return gq.quantize_dynamic(model.eval(), gq.Config(probe=False, **settings))


def save_chat_model(folder: Path, **settings: Any) -> None:
    tokens = {"vocab_size": 258, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.LlamaConfig(max_position_embeddings=512, **tokens, **_SIZES)
    quantized(transformers.LlamaForCausalLM(config), **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def results(folder: Path) -> dict[str, Any]:
    """Returns what the runtime gives for each of a version's programs."""
    chat = runtime.load(folder / "chat")
    options: runtime.GenerationOptions = {"min_new_tokens": 40, "max_new_tokens": 40}
    return {
        **runtime.load(folder / "graph.gq")(ROWS),
        "vectors": runtime.load(folder / "embedder").encode(TEXTS, prompt_name="query"),
        "logits": runtime.load(folder / "classifier").predict(TEXTS),
        "scores": runtime.load(folder / "reranker").predict(
            [*zip(TEXTS, TEXTS[::-1], strict=True)]
        ),
        "tokens": [*chat.generate(chat.tokenize(TEXTS[0]), **options)],
        "answer": "".join(chat.chat(MESSAGES, do_sample=True, seed=1, **options)).encode().hex(),
    }


def main() -> None:
    torch.manual_seed(0)
    folder = FIXTURES / f"v{PROGRAM_VERSION}"
    folder.mkdir(parents=True)
    gq.save(gq.quantize(Tagger().eval(), (torch.from_numpy(ROWS),)), folder / "graph.gq")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        modules = [Transformer(save_encoder(scratch / "bert")), Pooling(32), Normalize()]
        embedder = SentenceTransformer(modules=modules, prompts={"query": "far : "}, device="cpu")
        quantized(embedder).save(str(folder / "embedder"), create_model_card=False)
        for name, labels in (("classifier", 3), ("reranker", 1)):
            source = save_encoder(
                scratch / name, "BertForSequenceClassification", num_labels=labels
            )
            model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
            quantized(model).save_pretrained(folder / name)
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder / name)
    save_chat_model(folder / "chat")
    for name in ("embedder", "classifier", "reranker", "chat"):
        add_program(folder / name, None, trust_code=False, draft_seconds=30)
    np.savez(folder / "expected.npz", **results(folder))


if __name__ == "__main__":
    main()
