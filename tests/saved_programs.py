"""Reads and rewrites .gq files by hand. It imports no torch, so that the fuzzer starts quickly."""

import json
import zlib
from pathlib import Path

STORED = Path(__file__).parent / "fixtures" / "programs" / "v1"
PROGRAM = "graph_quant_program.gq"
_CHECKED = ("graph_quant", "graph_quant_program", "graph_quant_interface")


def parts_of(content):
    """(header, the tensors' bytes)"""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def description_of(content):
    return json.loads(parts_of(content)[0]["__metadata__"]["graph_quant_program"])


def with_description(content, description):
    """The file with another program in it, and a checksum that fits."""
    header, data = parts_of(content)
    metadata = header["__metadata__"]
    metadata["graph_quant_program"] = json.dumps(description)
    metadata["graph_quant_crc32"] = str(zlib.crc32("".join(map(metadata.get, _CHECKED)).encode()))
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data
