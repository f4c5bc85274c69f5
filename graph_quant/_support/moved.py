"""Lets pickles and imports find a module under the name that an earlier release gave it."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    f"graph_quant.{old}": f"graph_quant.{new}"
    for old, new in {
        **{name: f"_support.{name}" for name in "compat copying errors timing version".split()},
        "eager.portable": "portable.eager",
        "files": "export.files",
        "layout": "quant.layout",
        "lowering": "export.lowering",
        "lowering.portable_graph": "portable.graph",
        **{f"lowering.{name}": f"export.{name}" for name in ("program", "script", "source")},
        "native": "ops.native",
        "qparams": "quant.qparams",
        "stock_ops": "portable.stock_ops",
        "weights": "quant.rounding",
    }.items()
}


class _Forwarder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, stand_in: ModuleType) -> None:
        module = importlib.import_module(MOVED[stand_in.__name__])
        if any(old.startswith(f"{stand_in.__name__}.") for old in MOVED):
            vars(module).setdefault("__path__", [])
        sys.modules[stand_in.__name__] = module


def forward_old_names() -> None:
    sys.meta_path.append(_Forwarder())
