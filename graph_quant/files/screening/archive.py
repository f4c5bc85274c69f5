"""Screens each entry of an archive, as torch's own reader finds it."""

import zipfile
from collections.abc import Callable
from typing import IO

from graph_quant._support.compat import torch_script
from graph_quant._support.errors import GraphQuantError, first_line, is_out_of_memory
from graph_quant.files.screening import programs, scripts
from graph_quant.files.screening.rules import Suspicious, quoted

_Read = Callable[[str], bytes]
# At byte 4, it makes torch take the file for a mobile model, whatever else it holds.
_FLATBUFFER_MARK = b"PTMF"


def _screen_script_entry(entry: str, read: _Read) -> None:
    if entry.lower().endswith("pkl"):
        scripts.screen_pickle(read(entry))
    elif entry.lower().startswith("code/"):
        scripts.screen_source(entry, read(entry).decode("latin-1"))


def _screen_program_entry(entry: str, read: _Read) -> None:
    name = entry.lower()
    if name.startswith("models/"):
        programs.screen_graph(read(entry))
    elif name.startswith("data/aotinductor/"):
        raise Suspicious(f"it holds compiled code, {quoted(entry)}")
    elif name.startswith("data/") and name.endswith("_config.json"):
        folder = "/".join(name.split("/")[:2])
        for payload in programs.pickled_payloads(read(entry)):
            programs.screen_saved_tensors(read(f"{folder}/{payload}"))
    elif name.startswith("data/") and name.endswith(".pt"):
        programs.screen_saved_tensors(read(entry))


def _screen(stream: IO[bytes], is_program: bool) -> None:
    stream.seek(4)
    if stream.read(4) == _FLATBUFFER_MARK:
        raise Suspicious("it is marked as a mobile model")
    with zipfile.ZipFile(stream) as archive:
        names = [name.lower() for name in archive.namelist()]
    stream.seek(0)
    reader = torch_script.archive_reader(stream)
    # Torch finds an entry whatever its case, and reads an older layout if it meets "version".
    entries = reader.get_all_records()
    if (
        len({*names}) < len(names)
        or len({*map(str.lower, entries)}) < len(entries)
        or "version" in names
    ):
        raise Suspicious("its entries can be read in two ways")
    for entry in entries:
        (_screen_program_entry if is_program else _screen_script_entry)(entry, reader.get_record)


def screen_archive(stream: IO[bytes], name: str, is_program: bool) -> None:
    """Runs nothing that the archive holds. docs/format.md says what it cannot promise."""
    try:
        _screen(stream, is_program)
    except Suspicious as finding:
        raise GraphQuantError(
            f"{name} was not opened, since it could run code of its own: {finding}. If you trust "
            "its author, pass trust_code=True, or --trust-code on the command line"
        ) from None
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
        if is_out_of_memory(error):
            raise
        raise GraphQuantError(
            f"{name} is damaged ({first_line(error)[:120]}); copy or save it again"
        ) from error
