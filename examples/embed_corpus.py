"""Embeds a corpus, one text a line, and saves the vectors.

python examples/embed_corpus.py corpus.txt vectors.npy
"""

import argparse
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

import graph_quant as gq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    with options.corpus.open(encoding="utf-8-sig") as file:
        texts = [line.strip() for line in file]

    model = SentenceTransformer(options.model, device="cpu")
    model = gq.compile(gq.quantize_dynamic(model, gq.Config(skip_padding=True)))
    np.save(options.vectors, model.encode(texts, show_progress_bar=True))


if __name__ == "__main__":
    main()
