"""Screens an exported program. Torch pastes many of its strings into Python source, and runs it."""

import ast
import builtins
import io
import json
import re
from collections.abc import Iterator

import torch

from graph_quant._support.quiet import quietly
from graph_quant.files.screening.rules import FORBIDDEN_OPS, OP_NAMESPACES, Suspicious, quoted

# Can be pasted anywhere, or only between quotes.
_PLAIN = re.compile(r"[\w .:/+-]*")
_QUOTABLE = re.compile(r"[^'\"\\\r\n]*")

_OP = re.compile(rf"torch\.ops\.(?:{'|'.join(OP_NAMESPACES)})\.(\w+)\.(?!__)\w+")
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


def screen_saved_tensors(data: bytes) -> None:
    """Torch tries its safe loader too, but then falls back to plain pickle."""
    try:
        if data:
            with quietly():
                torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception:
        raise Suspicious("it holds a pickle of more than tensors") from None


def _nodes_of(expression: str, kinds: tuple[type, ...]) -> list[ast.AST] | None:
    """None unless it is one line of arithmetic and those kinds of node, with plain strings."""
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
    """Such as `L['x'].size()[1] == 32`."""
    nodes = _nodes_of(source, (ast.Attribute, ast.Subscript))
    if nodes is None:
        return False
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    return all(map(_GUARD_FUNCTION.fullmatch, called)) and not any("__" in x for x in attributes)


def _is_size_expression(source: str) -> bool:
    """Such as `Mul(Integer(32), Symbol('s0', integer=True))`, which sympy evaluates."""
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
        return op[1] not in FORBIDDEN_OPS
    return bool(_CONTROL_FLOW.fullmatch(target) or _SIZE_FUNCTION.fullmatch(target))


def _strings(value: object, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each string of parsed JSON, with the keys that lead to it. A key comes with no path."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (), key
            yield from _strings(item, (*path, key))


def _is_structure(text: str, has_plain_keys: bool) -> bool:
    """Of the inputs or outputs. An enum or a defaultdict in it would import a module."""
    for path, string in _strings(json.loads(text)):
        if string in ("__enum__", "default_factory_module"):
            return False
        if path[-1:] == ("context",) and string.lstrip().startswith(("[", "{", '"')):
            if not _is_structure(string, has_plain_keys):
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
        return _is_structure(text, has_plain_keys=key == "in_spec")
    is_op_argument = path[-4:-1] == ("nodes", "inputs", "arg") and key.startswith("as_string")
    if is_op_argument or path[-2:-1] == ("metadata",):
        return True
    is_attribute = key == "fqn" or key.endswith(("parameter_name", "buffer_name", "constant_name"))
    is_quoted = is_attribute or key in ("as_string", "torch_version")
    return bool((_QUOTABLE if is_quoted else _PLAIN).fullmatch(text))


def screen_graph(data: bytes) -> None:
    for path, text in dict.fromkeys(_strings(json.loads(data))):
        if not _is_harmless(path, text):
            raise Suspicious(f"its graph has {quoted(text)} as a {quoted((path or ['name'])[-1])}")


def pickled_payloads(data: bytes) -> list[str]:
    """Of the weights or constants that a config lists, the entries that torch would unpickle."""
    payloads = json.loads(data)["config"]
    for name, payload in payloads.items():
        if not payload["path_name"].startswith(("weight_", "tensor_")):
            raise Suspicious(f"it holds an object that is no tensor, {quoted(name)}")
    return [payload["path_name"] for payload in payloads.values() if payload["use_pickle"]]
