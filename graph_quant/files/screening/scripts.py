"""Screens TorchScript. Its source is read as text, since compiling it can already run ops."""

import pickletools
import re

from graph_quant.files.screening.rules import FORBIDDEN_OPS, OP_NAMESPACES, Suspicious, quoted

# The only kind of string that torch writes.
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
_BLANK = "$"
# Comments, other quotes and joined strings could make torch read other tokens than we do.
_UNUSUAL = re.compile(r"[^\w \n.,:=()\[\]{}<>+\-*/@%&|^~!$]|\$\s*\$", re.ASCII)
_OCTAL = re.compile(r"\\([0-7]{3})")
_PORTABLE_OPS = r"onednn\.qlinear_(?:prepack|pointwise)\b"
# `ops` is torch.ops, unless it is an attribute or declares one.
_FOREIGN_OPS = re.compile(
    rf"(?<![\w.])ops\b(?! : )(?!\.(?:{'|'.join(OP_NAMESPACES)})\.|\.{_PORTABLE_OPS})[\w.]*",
    re.ASCII,
)
# A portable file prepares its weights as it loads. That code is screened as all the rest is.
_PORTABLE_WEIGHT = re.compile(r"code/__torch__/graph_quant/files/portable_weight(/\w+)?\.py")
_PICKLED_GLOBALS = re.compile(
    r"__torch__(?!\.torch\.classes)[\w.]* \w+"
    r"|collections OrderedDict"
    r"|torch (\w+Storage|device|Size|per_\w+|[a-z]+\d+\w*)"
    r"|torch\._utils _rebuild_(tensor(_v\d)?|parameter|qtensor|sparse_tensor)"
    r"|torch\.jit\._pickle (build_\w+|restore_type_tag)"
    r"|builtins complex"
)
_OTHER_WAYS_TO_A_GLOBAL = ("STACK_GLOBAL", "INST", "EXT1", "EXT2", "EXT4")


def screen_pickle(data: bytes) -> None:
    try:
        steps = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(data)]
    except ValueError:
        raise Suspicious("it holds a pickle that cannot be read") from None
    for name, argument in steps:
        is_foreign = name == "GLOBAL" and not _PICKLED_GLOBALS.fullmatch(str(argument))
        if is_foreign or name in _OTHER_WAYS_TO_A_GLOBAL:
            raise Suspicious(f"it unpickles {quoted(argument or 'a Python object')}")


def _without_submodule(code: str, name: str) -> str:
    """A submodule may have a forbidden op's name. Unlike an op, it is never called itself."""
    for variable in re.findall(rf"^ +(\w+) = self\.{name}$", code, re.MULTILINE):
        read = rf"^ +{variable} = self\.{name}$"
        harmless = (
            rf"^ +\w+ = self\.{name}$",
            rf"^ +{name} : ",
            rf"(?:[=(,\[]|\breturn) ?\({variable}\)\.",
            rf"\bgetattr\({variable}, ",
        )
        rest = re.sub("|".join(harmless), " ", code, flags=re.MULTILINE)
        if not re.search(rf"\b{variable}\b", rest):
            code = re.sub(read, "", code, flags=re.MULTILINE)
    return code


def screen_source(entry: str, source: str) -> None:
    code = _STRING.sub(_BLANK, source)
    if unusual := _UNUSUAL.search(code):
        raise Suspicious(f"its source has {quoted(unusual[0])} where torch writes none")
    if "__setstate__" in code and not _PORTABLE_WEIGHT.fullmatch(entry):
        raise Suspicious("it has a __setstate__ method, which runs as the file loads")
    if found := _FOREIGN_OPS.search(code) or re.search(r"\btorch\.classes\b[\w.]*", code):
        raise Suspicious(f"it uses {quoted(found[0])}, which is not one of torch's tensor ops")
    # `getattr` takes a string for a name.
    strings = _STRING.findall(source) if "getattr" in code else []
    names = {_OCTAL.sub(lambda escape: chr(int(escape[1], 8)), text) for text in strings}
    for op in FORBIDDEN_OPS:
        if op in names or re.search(rf"\.\s*{op}\b", _without_submodule(code, op)):
            raise Suspicious(f"it calls {op}, which reaches outside the model")
