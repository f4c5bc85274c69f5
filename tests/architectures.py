"""Measures each architecture of the zoo. Run it to write the table in docs/architectures.md."""

import copy
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import nn
from zoo import ZOO

import graph_quant as gq

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
HEADINGS = ["architecture", "quantized", "dB", "loop", "ops outside", "which, the commonest first"]
# These compute nothing.
FREE = set(
    "_local_scalar_dense alias as_strided chunk detach detach_ empty empty_strided expand "
    "expand_as flatten is_nonzero item lift_fresh movedim narrow permute reshape resolve_conj "
    "resolve_neg result_type select set_ slice split split_with_sizes squeeze t transpose unbind "
    "unflatten unfold unsqueeze view view_as".split()
)
FREE_IF_IDLE = {"contiguous", "dropout", "to", "type_as"}


class Row(NamedTuple):
    share: float
    db: float
    loop: str
    outside: int
    commonest: str


def ops_outside(function):
    """The ATen ops that it calls, but for those inside another op."""
    with torch.profiler.profile() as profile:
        function()
    found = Counter()
    for event in profile.events():
        space, _, name = event.name.partition("::")
        is_free = name in FREE or (name in FREE_IF_IDLE and not event.cpu_children)
        if space == "aten" and event.cpu_parent is None and not is_free:
            found[name] += 1
    return found


def median_db(found, expected):
    """Of the rows. One token for which a router picks another expert would decide their mean."""
    return float(
        (20 * torch.log10(expected.norm(dim=-1) / (found - expected).norm(dim=-1))).median()
    )


def of_generating(architecture, model, fast):
    def generate(inputs, count, **options):
        return fast.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **options)

    alone, batch = architecture.inputs(1, 21), architecture.inputs(2, 21)
    output = generate(alone, 8, output_logits=True, return_dict_in_generate=True)
    text = output.sequences[0, -8:]

    def forced(ids, scores):
        return scores.index_fill(1, text[ids.shape[1] - output.sequences.shape[1]], 1e4)

    options = {"output_logits": True, "return_dict_in_generate": True, "logits_processor": [forced]}
    expected = model.generate(**alone, min_new_tokens=8, max_new_tokens=8, **options).logits
    # An encoder's call is recorded and journaled before it is replayed.
    for _ in range(4):
        generate(batch, 6)
    outside = ops_outside(lambda: generate(batch, 6)) - ops_outside(lambda: generate(batch, 5))
    is_native = not any("own loop" in note for note in gq.summary(fast).eager)
    db = median_db(torch.cat(output.logits), torch.cat(expected))
    return db, "native" if is_native else "library's", outside


def of_one_call(architecture, model, fast):
    inputs, name = architecture.inputs(2, 21), architecture.outputs[0]
    for _ in range(4):
        found = fast(**inputs)[name]
    return median_db(found, model(**inputs)[name]), "", ops_outside(lambda: fast(**inputs))


def _rounded(x, axes):
    step = x.abs().amax(axes, keepdim=True).clamp(min=1e-30) / 127
    return (x / step).round() * step


def in_textbook_int8(model):
    """A copy with each weight row and each layer's input rounded to int8, in plain torch."""
    model = copy.deepcopy(model)
    for layer in model.modules():
        is_convolution = isinstance(layer, nn.modules.conv._ConvNd)
        for weight in (x for x in layer.parameters(recurse=False) if x.dim() > 1):
            weight.data = _rounded(weight.data, [*range(1, weight.dim())] if is_convolution else -1)
        if is_convolution or isinstance(layer, nn.Linear | transformers.Conv1D):
            axis = 1 if is_convolution else -1
            layer.register_forward_pre_hook(lambda _, x, axis=axis: (_rounded(x[0], axis), *x[1:]))
    return model


@torch.no_grad()
def textbook_db(name):
    """What `in_textbook_int8` keeps on one call. It uses none of our code."""
    architecture = ZOO[name]
    model, inputs = architecture.build(), architecture.inputs(2, 21)
    models = in_textbook_int8(model), model
    if not architecture.generates:
        return median_db(*(x(**inputs)[architecture.outputs[0]] for x in models))
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    inputs = architecture.inputs(4, 21)
    return median_db(*(x.generate(**inputs, **options).logits[0] for x in models))


@torch.no_grad()
def measure(name):
    architecture = ZOO[name]
    model = architecture.build()
    fast = gq.compile(gq.quantize_dynamic(model, gq.Config()))
    record = gq.summary(fast)
    sizes = [sum(x.parameters for x in layers) for layers in (record.quantized, record.layers)]
    measured = of_generating if architecture.generates else of_one_call
    db, loop, outside = measured(architecture, model, fast)
    commonest = ", ".join(
        f"`{op}`" for op, _ in sorted(outside.items(), key=lambda x: (-x[1], x[0]))
    )
    return Row(sizes[0] / sizes[1], db, loop, outside.total(), commonest)


def published():
    """The page's rows, and the version of transformers that they were measured with."""
    text = PAGE.read_text()
    lines = (line.strip("|").split("|") for line in text.splitlines() if line.startswith("| `"))
    cells = ([cell.strip() for cell in line] for line in lines if len(line) == len(HEADINGS))
    rows = {
        name.strip("`"): Row(float(share[:-1]) / 100, float(db), loop, int(outside), commonest)
        for name, share, db, loop, outside, commonest in cells
    }
    return rows, re.search(r"With transformers (\S+)\.", text)[1]


def publish():
    rows = {name: measure(name) for name in ZOO}
    cells = [[f"`{name}`", f"{x.share:.1%}", f"{x.db:.0f}", *x[2:]] for name, x in rows.items()]
    lines = [HEADINGS, ["---"] * len(HEADINGS), *cells]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    text = f"<!-- zoo -->\n{table}\n\nWith transformers {transformers.__version__}.\n<!-- /zoo -->"
    PAGE.write_text(re.sub("<!-- zoo -->.*<!-- /zoo -->", text, PAGE.read_text(), flags=re.S))


if __name__ == "__main__":
    publish()
