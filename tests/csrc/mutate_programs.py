"""Opens and runs damaged programs: `mutate_programs.py FOLDER SEED SECONDS`.

FOLDER has .gq files with the inputs of each in an .npz file, and folders that have a program. Any
outcome but a result or a GraphQuantError ends the process, and leaves the cause in FOLDER/last.
"""

import collections
import random
import shutil
import sys
import time
from pathlib import Path

import numpy as np
from saved_programs import PROGRAM, description_of, with_description

import graph_quant_runtime as runtime

NUMBERS = [*range(-3, 10), 15, 16, 17, 31, 32, 33, 64, 127, 128, 129, 2**31, 2**62, 2**63 - 1]
NUMBERS += [-(2**31), -(2**63), 2**57]
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 uint16 float8_e5m2"
TOKENS = [
    "_",
    "[",
    "]",
    "[ ]",
    ";",
    "~7ff8000000000000",
    "~fff0000000000000",
    "~3fe0",
    ":%",
    ":%zz",
]
TOKENS += [f":{name}" for name in DTYPES.split()]


def change_steps(draw, description, vocabulary):
    steps = [step.split() for step in description["steps"].split(";") if step]
    index = draw.randrange(len(steps))
    step, way = steps[index], draw.random()
    at = draw.randrange(len(step))
    if way < 0.3:
        places = [i for i, x in enumerate(step) if x[0] in "%#"] or [at]
        at = draw.choice(places)
        step[at] = f"{draw.choice('%%%#')}{draw.randrange(int(steps[0][0]) + index + 1)}"
    elif way < 0.6:
        places = [i for i, x in enumerate(step) if i and x.lstrip("-").isdigit()] or [at]
        step[draw.choice(places)] = str(draw.choice(NUMBERS))
    elif way < 0.7:
        step[at] = draw.choice(TOKENS)
    elif way < 0.8:
        step[1] = draw.choice(vocabulary)[1]
    elif way < 0.9:
        # Another kind of step, on tensors that exist by now.
        tensors = [x for x in step if x[0] == "%"] or ["%0"]
        other = draw.choice(vocabulary)
        step[1:] = [draw.choice(tensors) if x[0] == "%" else x for x in other[1:]]
    elif way < 0.95:
        del step[at]
    else:
        steps.insert(draw.randrange(len(steps)), steps.pop(index))
    description["steps"] = "".join(f"{' '.join(step)};" for step in steps)


def change_weight(draw, description, _):
    weight, other = draw.choices(description["weights"], k=2)
    way = draw.random()
    if way < 0.4:
        weight.update(other)
    elif way < 0.6:
        weight["shape"] = draw.choice(
            [weight["shape"][::-1], [*weight["shape"], 1], other["shape"]]
        )
    elif way < 0.8:
        weight["dtype"] = draw.choice(DTYPES.split())
    else:
        odd = [[draw.choice(NUMBERS)], "", None, {}, "__metadata__", "../x", "\ud83d\ude00"]
        weight[draw.choice([*weight])] = draw.choice(odd)


def change_bytes(draw, content):
    header_end = 8 + int.from_bytes(content[:8], "little")
    content, way = bytearray(content), draw.random()
    if way < 0.1:
        return content[: draw.randrange(len(content))]
    for _ in range(draw.choice([1, 3, 30])):
        at = draw.randrange(header_end if way < 0.5 else len(content))
        content[at] = draw.choice([draw.randrange(256), *b'"\\{}[],:-09u', 0x7F, 0x80, 0xFF])
    return content


def use(model, inputs):
    if model.kind == "graph":
        return model(*inputs)
    if model.kind == "language model":
        return [*model.generate([5, 6, 5, 6], max_new_tokens=3, prompt_lookup_num_tokens=2)]
    return (model.encode if model.kind == "embedder" else model.predict)(
        ["a film", "bad"] if model.kind == "embedder" else [("a film", "bad"), ("the", "a")]
    )


def main(folder, seed, seconds):
    draw, work = random.Random(seed), folder / "last"
    shutil.rmtree(work, ignore_errors=True)
    shutil.copytree(folder, work)
    files = sorted([*work.glob("*.gq"), *work.glob(f"*/{PROGRAM}")])
    contents = {file: file.read_bytes() for file in files}
    inputs = {x.with_suffix(".gq"): [*np.load(x).values()] for x in work.glob("*.npz")}
    texts = [description_of(content)["steps"] for content in contents.values()]
    by_name = {step.split()[1]: step.split() for text in texts for step in text.split(";") if step}
    vocabulary, outcomes = [*by_name.values()], collections.Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        file = draw.choice(files)
        if draw.random() < 0.25:
            changed = change_bytes(draw, contents[file])
        else:
            description = description_of(contents[file])
            for _ in range(draw.choice([1, 1, 1, 2])):
                change = change_weight if draw.random() < 0.2 else change_steps
                change(draw, description, vocabulary)
                if any(len(step.split()) < 2 for step in description["steps"].split(";")[:-1]):
                    break
                if change is change_weight or not description["steps"].split()[0].isdigit():
                    break
            changed = with_description(contents[file], description)
        # A new file, since the last model may still map the old one.
        file.unlink()
        file.write_bytes(changed)
        (work / "which").write_text(str(file))
        stage = "refused at the load"
        try:
            model = runtime.load(file, draw.choice([1, 2]), verify=draw.random() < 0.2)
            stage = "refused in the run"
            use(model, inputs.get(file))
            stage = "ran"
        except runtime.GraphQuantError:
            pass
        outcomes[stage] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
