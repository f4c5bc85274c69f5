"""Embeds a corpus on Ray Data, and writes Parquet. Needs the extra `examples`.

graph-quant quantize sentence-transformers/all-MiniLM-L6-v2 -o embedder/
python examples/embed_on_ray.py embedder/ corpus.txt vectors/

It starts a local Ray unless RAY_ADDRESS names a cluster, whose nodes must all see those paths.
"""

import argparse
import os
from typing import Any

import ray

import graph_quant_runtime


class Embedder:
    """Each worker maps the same weights, and needs only the runtime installed."""

    def __init__(self, folder: str, threads: int) -> None:
        self.model = graph_quant_runtime.load(folder, threads)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "vector": self.model.encode(batch["text"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "corpus", "vectors"):
        parser.add_argument(name, type=os.path.abspath)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    options = parser.parse_args()

    ray.init(os.environ.get("RAY_ADDRESS", "local"), include_dashboard=False)
    wanted, available = options.workers * options.threads, ray.cluster_resources()["CPU"]
    if wanted > available:
        parser.error(f"the workers need {wanted} CPUs, and Ray has {available:g}; ask for fewer")
    # The workers may hold every CPU, so reading and writing must not wait for one.
    light = {"ray_remote_args": {"num_cpus": 0}}
    ray.data.read_text(options.corpus, **light).map_batches(
        Embedder,
        fn_constructor_args=(options.model, options.threads),
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_cpus=options.threads,
        batch_size=512,
    ).write_parquet(options.vectors, **light)


if __name__ == "__main__":
    main()
