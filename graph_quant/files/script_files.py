"""Writes a TorchScript archive a tensor at a time. Torch's own writer holds two more copies of the
whole file, and puts the paths of its source files in it."""

import io
import zipfile
from typing import IO

import torch

from graph_quant._support.compat import torch_script

_PICKLES = ".data/ts_code/0/"


def write_script(module: torch.jit.ScriptModule, stream: IO[bytes], extra: dict[str, str]) -> None:
    tensors = [x for x in (*module.parameters(), *module.buffers()) if x.layout == torch.strided]
    rest = io.BytesIO()
    storages = torch_script.serialize_code(module, [x.untyped_storage() for x in tensors], rest)
    with zipfile.ZipFile(rest) as archive:
        small = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    writer = torch_script.archive_writer(stream)
    for name, storage in storages.items():
        writer.write_record(f"data/{name}", storage, storage.nbytes())
    records = {f"extra/{name}": text.encode() for name, text in extra.items()}
    # Under a lower one, the loader would give some ops their older meanings.
    records[".data/version"] = f"{torch_script.newest_operator_version()}\n".encode()
    for name, data in small.items():
        if name.endswith(".storage"):
            # A tensor attribute or a constant in the code. Each pickle has its own folder.
            key = name.removeprefix(".data/")
            users = (
                x for x in ("data", "constants") if key.encode() in small[f"{_PICKLES}{x}.pkl"]
            )
            records.update({f"{folder}/{key}": data for folder in users})
        elif name.startswith(("code/", _PICKLES)):
            records.update(
                {} if name.endswith(".debug_pkl") else {name.removeprefix(_PICKLES): data}
            )
    for name, data in records.items():
        writer.write_record(name, data, len(data))
    writer.write_end_of_file()
