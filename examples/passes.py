"""Takes an FX graph through the passes one by one, and saves it as TorchScript."""

import argparse

import torch
from torch import nn

import graph_quant as gq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the TorchScript file to write")
    output = parser.parse_args().output

    model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10)).eval()
    graph = torch.fx.symbolic_trace(model)

    # Each linear's input gets a node that returns its scale and zero point.
    gq.passes.insert_choose_qparams(graph)
    choose_qparams = torch.ops.graph_quant.choose_qparams.default
    for node in graph.graph.find_nodes(op="call_function", target=choose_qparams):
        print(node.format_node())

    # The linears become integer products, which then take in the ops around them.
    gq.passes.rewrite_linear(graph)
    gq.passes.fuse(graph)

    if hasattr(torch.jit, "save"):
        torch.jit.save(torch.jit.script(graph), output)
        loaded = torch.jit.load(output)
    else:  # torch 2.16 has dropped it
        gq.save(graph, output)
        loaded = gq.load(output)
    x = torch.randn(4, 256)
    expected, found = model(x), loaded(x)
    print(f"relative error against float: {(found - expected).norm() / expected.norm():.2%}")


if __name__ == "__main__":
    main()
