"""Looks through a TorchScript or .pt2 archive for code that no ordinary model has."""

import ast
import builtins
import io
import json
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

import torch

from graph_quant._support.compat import torch_script
from graph_quant._support.errors import GraphQuantError, first_line, is_out_of_memory
from graph_quant._support.quiet import quietly

# Other libraries' ops may do anything. torchvision keeps its file ops in another namespace.
_OP_NAMESPACES = ("aten", "prim", "prims", "graph_quant", "torchvision")
# The ops in those that reach outside the model: to files, to Python or to other machines.
_FORBIDDEN_OPS = ("save", "from_file", "PythonOp", "rpc_async", "rpc_remote", "rpc_sync")


_Read = Callable[[str], bytes]
# At byte 4, it makes torch take the file for a mobile model, whatever else it holds.
_FLATBUFFER_MARK = b"PTMF"

# In TorchScript's source and pickles. This is the only kind of string that torch writes.
_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*)"')
_BLANK = "$"
# Comments, other quotes and joined strings could make torch read other tokens than we do.
_UNUSUAL = re.compile(r"[^\w \n.,:=()\[\]{}<>+\-*/@%&|^~!$]|\$\s*\$", re.ASCII)
_OCTAL = re.compile(r"\\([0-7]{3})")
_PORTABLE_OPS = r"onednn\.qlinear_(?:prepack|pointwise)\b"
# `ops` is torch.ops, unless it is an attribute or declares one.
_FOREIGN_OPS = re.compile(
    rf"(?<![\w.])ops\b(?! : )(?!\.(?:{'|'.join(_OP_NAMESPACES)})\.|\.{_PORTABLE_OPS})[\w.]*",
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

# In an exported program, whose strings torch pastes into source: anywhere, or between quotes.
_PLAIN = re.compile(r"[\w .:/+-]*")
_QUOTABLE = re.compile(r"[^'\"\\\r\n]*")

_OP = re.compile(rf"torch\.ops\.(?:{'|'.join(_OP_NAMESPACES)})\.(\w+)\.(?!__)\w+")
_CONTROL_FLOW = re.compile(
    r"torch\.ops\.higher_order\.(cond|while_loop|map_impl|scan|associative_scan|flex_attention"
    r"|wrap_with_set_grad_enabled|wrap_with_autocast|auto_functionalized(_v2)?)"
)
_SIZE_FUNCTION = re.compile(
    r"_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|[lr]shift|and_|or_|xor|not_"
    r"|eq|ne|[lg][et]|getitem)|math\.[a-z]\w*|torch\._?sym_\w+"
)
_GUARD_FUNCTION = re.compile(
    rf"max|min|abs|round|int|float|bool|len|IsNonOverlappingAndDenseIndicator"
    rf"|cast_symbool_to_symint_guardless|{_SIZE_FUNCTION.pattern}"
    r"|L\[.*\.(size|stride|storage_offset|numel|dim)"
)
_ARITHMETIC = (
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load, ast.Name, ast.Constant, ast.Call),
)


class _Suspicious(Exception):
    """A finding of the screening, with a message such as "it calls aten::save"."""


def _quoted(text: object) -> str:
    """Returns text from the file for a message: short, and with no control characters."""
    return ascii(str(text)[:80])


def _screen_pickle(data: bytes) -> None:
    try:
        steps = [(opcode.name, argument) for opcode, argument, _ in pickletools.genops(data)]
    except ValueError:
        raise _Suspicious("it holds a pickle that cannot be read") from None
    for name, argument in steps:
        is_foreign = name == "GLOBAL" and not _PICKLED_GLOBALS.fullmatch(str(argument))
        if is_foreign or name in _OTHER_WAYS_TO_A_GLOBAL:
            raise _Suspicious(f"it unpickles {_quoted(argument or 'a Python object')}")


def _without_submodule(code: str, name: str) -> str:
    """Drops the reads of a submodule named like a forbidden op. Unlike an op, it is not called."""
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


def _screen_source(entry: str, source: str) -> None:
    code = _STRING.sub(_BLANK, source)
    if unusual := _UNUSUAL.search(code):
        raise _Suspicious(f"its source has {_quoted(unusual[0])} where torch writes none")
    if "__setstate__" in code and not _PORTABLE_WEIGHT.fullmatch(entry):
        raise _Suspicious("it has a __setstate__ method, which runs as the file loads")
    if found := _FOREIGN_OPS.search(code) or re.search(r"\btorch\.classes\b[\w.]*", code):
        raise _Suspicious(f"it uses {_quoted(found[0])}, which is not one of torch's tensor ops")
    # `getattr` takes a string for a name.
    strings = _STRING.findall(source) if "getattr" in code else []
    names = {_OCTAL.sub(lambda escape: chr(int(escape[1], 8)), text) for text in strings}
    for op in _FORBIDDEN_OPS:
        if op in names or re.search(rf"\.\s*{op}\b", _without_submodule(code, op)):
            raise _Suspicious(f"it calls {op}, which reaches outside the model")


def _screen_saved_tensors(data: bytes) -> None:
    """Refuses what torch's safe loader refuses, since export then falls back to plain pickle."""
    try:
        if data:
            with quietly():
                torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise _Suspicious("it holds a pickle of more than tensors") from None


def _nodes_of(expression: str, kinds: tuple[type, ...]) -> list[ast.AST] | None:
    """Returns the AST nodes of one line of arithmetic, `kinds` and plain strings; else None."""
    if re.search(r'["#\\\r\n]', expression):
        return None
    try:
        nodes = [*ast.walk(ast.parse(expression, mode="eval").body)]
    except (SyntaxError, ValueError):
        return None
    strings = [x.value for x in nodes if isinstance(x, ast.Constant) and isinstance(x.value, str)]
    are_allowed = all(isinstance(node, _ARITHMETIC + kinds) for node in nodes)
    return nodes if are_allowed and all(map(_PLAIN.fullmatch, strings)) else None


def _is_guard(source: str) -> bool:
    """Whether the source is a size guard, such as `L['x'].size()[1] == 32`."""
    nodes = _nodes_of(source, (ast.Attribute, ast.Subscript))
    if nodes is None:
        return False
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    return all(map(_GUARD_FUNCTION.fullmatch, called)) and not any("__" in x for x in attributes)


def _is_size_expression(source: str) -> bool:
    """Whether sympy may evaluate the source, such as `Mul(Integer(32), Symbol('s0'))`."""
    import sympy

    def is_mathematics(name: str) -> bool:
        # Sympy makes a symbol of a name that neither it nor Python knows.
        value = getattr(sympy, name, sympy.Basic)
        kind = value if isinstance(value, type) else type(value)
        return issubclass(kind, sympy.Basic) and not hasattr(builtins, name) and "__" not in name

    nodes = _nodes_of(source, (ast.keyword,))
    return nodes is not None and all(is_mathematics(x.id) for x in nodes if isinstance(x, ast.Name))


def _is_allowed_target(target: str) -> bool:
    if op := _OP.fullmatch(target):
        return op[1] not in _FORBIDDEN_OPS
    return bool(_CONTROL_FLOW.fullmatch(target) or _SIZE_FUNCTION.fullmatch(target))


def _strings(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields each string of parsed JSON, with the keys that lead to it. A key has no path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (), key
            yield from _strings(item, (*path, key))


def _is_harmless_tree_spec(text: str, *, has_plain_keys: bool) -> bool:
    """Whether a spec of inputs or outputs is safe. An enum or defaultdict would import a module."""
    for path, string in _strings(json.loads(text)):
        if string in ("__enum__", "default_factory_module"):
            return False
        if path[-1:] == ("context",) and string.lstrip().startswith(("[", "{", '"')):
            if not _is_harmless_tree_spec(string, has_plain_keys=has_plain_keys):
                return False
        elif has_plain_keys and not _PLAIN.fullmatch(string):
            return False
    return True


def _is_harmless(path: tuple[str, ...], text: str) -> bool:
    key = path[-1] if path else ""
    if key in ("target", "as_operator"):
        return _is_allowed_target(text)
    if key == "expr_str":
        return _is_size_expression(text)
    if key == "guards_code":
        return _is_guard(text)
    if key in ("in_spec", "out_spec"):
        return _is_harmless_tree_spec(text, has_plain_keys=key == "in_spec")
    is_op_argument = path[-4:-1] == ("nodes", "inputs", "arg") and key.startswith("as_string")
    if is_op_argument or path[-2:-1] == ("metadata",):
        return True
    is_attribute = key == "fqn" or key.endswith(("parameter_name", "buffer_name", "constant_name"))
    is_quoted = is_attribute or key in ("as_string", "torch_version")
    return bool((_QUOTABLE if is_quoted else _PLAIN).fullmatch(text))


def _screen_graph(data: bytes) -> None:
    for path, text in dict.fromkeys(_strings(json.loads(data))):
        if not _is_harmless(path, text):
            key = path[-1] if path else "name"
            raise _Suspicious(f"its graph has {_quoted(text)} as a {_quoted(key)}")


def _pickled_payloads(data: bytes) -> list[str]:
    """Returns the entries that torch would unpickle, of a config's weights or constants."""
    payloads = json.loads(data)["config"]
    for name, payload in payloads.items():
        if not payload["path_name"].startswith(("weight_", "tensor_")):
            raise _Suspicious(f"it holds an object that is no tensor, {_quoted(name)}")
    return [payload["path_name"] for payload in payloads.values() if payload["use_pickle"]]


def _screen_script_entry(entry: str, read: _Read) -> None:
    if entry.lower().endswith("pkl"):
        _screen_pickle(read(entry))
    elif entry.lower().startswith("code/"):
        _screen_source(entry, read(entry).decode("latin-1"))


def _screen_program_entry(entry: str, read: _Read) -> None:
    name = entry.lower()
    if name.startswith("models/"):
        _screen_graph(read(entry))
    elif name.startswith("data/aotinductor/"):
        raise _Suspicious(f"it holds compiled code, {_quoted(entry)}")
    elif name.startswith("data/") and name.endswith("_config.json"):
        folder = "/".join(name.split("/")[:2])
        for payload in _pickled_payloads(read(entry)):
            _screen_saved_tensors(read(f"{folder}/{payload}"))
    elif name.startswith("data/") and name.endswith(".pt"):
        _screen_saved_tensors(read(entry))


def _screen(stream: IO[bytes], *, is_program: bool) -> None:
    stream.seek(4)
    if stream.read(4) == _FLATBUFFER_MARK:
        raise _Suspicious("it is marked as a mobile model")
    with zipfile.ZipFile(stream) as archive:
        names = [name.lower() for name in archive.namelist()]
    stream.seek(0)
    reader = torch_script.archive_reader(stream)
    # Torch finds an entry whatever its case, and reads an older layout if it meets "version".
    entries = reader.get_all_records()
    has_duplicates = len({*names}) < len(names) or len({*map(str.lower, entries)}) < len(entries)
    if has_duplicates or "version" in names:
        raise _Suspicious("its entries can be read in two ways")
    screen_entry = _screen_program_entry if is_program else _screen_script_entry
    for entry in entries:
        screen_entry(entry, reader.get_record)


def screen_archive(stream: IO[bytes], name: str, *, is_program: bool) -> None:
    """Refuses an archive that could run code. docs/format.md says what it cannot promise."""
    try:
        _screen(stream, is_program=is_program)
    except _Suspicious as finding:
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
