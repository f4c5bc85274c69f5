"""The two ways that `from_pretrained` fills a quantized model.

Either way the model stays a float one while transformers loads it, so its renaming, tying and
initializing work as ever. Until then, the weights that are to be quantized take no memory.
"""

import abc
import functools
import mmap
import re
import tempfile
from typing import IO

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import is_mapped
from graph_quant.accuracy.fitting.fit import Fitter
from graph_quant.config import Config
from graph_quant.eager.adoption import check_layer_takes
from graph_quant.eager.convert import fill, finish, quantize_layers
from graph_quant.eager.kinds import fix_weights
from graph_quant.eager.plan import plan
from graph_quant.hf.checkpoint import Checkpoint
from graph_quant.quant.state import StateReader
from graph_quant.quant.table import Adopter
from graph_quant.quant.weight import PARTS
from graph_quant.record import LOADED_IN_FLOAT


class _SpilledTensors:
    """A temporary file of tensors. It has no name, and goes when the last of them does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def mapped(self, tensor: Tensor) -> Tensor:
        """Returns a mapped copy. A weight that was not cast or converted is mapped already."""
        if is_mapped(tensor):
            return tensor
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            end = self._file.seek(0, 2)
            offset = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
            self._file.write(tensor.detach().contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
            number = self._file.fileno()
            memory = mmap.mmap(number, tensor.nbytes, access=mmap.ACCESS_COPY, offset=offset)
        except OSError as error:
            raise GraphQuantError(
                f"the float weights cannot be kept in a temporary file ({first_line(error)}); set "
                "TMPDIR to a folder with more room, or load the model in its checkpoint's dtype"
            ) from error
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None


def _put(model: PreTrainedModel, name: str, tensor: Tensor) -> None:
    owner, _, part = name.rpartition(".")
    setattr(model.get_submodule(owner), part, tensor)


def _stand_in(weight: Tensor) -> nn.Parameter:
    """Returns a parameter of the weight's shape that takes no memory and is not initialized."""
    zero = torch.zeros((), dtype=weight.dtype, device="cpu")
    stand_in = nn.Parameter(zero.expand(weight.shape))
    vars(stand_in)["_is_hf_initialized"] = True
    return stand_in


class Loading(abc.ABC):
    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        # transformers ties them only after loading, and the plan must see the ties.
        for target, source in model.all_tied_weights_keys.items():
            _put(model, target, model.get_parameter_or_buffer(source))
        self.model, self.config = model, config
        self.planned = plan(model, config)
        self.weights = {weight.source: weight for weight in self.planned.table.weights}
        self._tied = {name: group for group in self.planned.ties for name in group}
        self._shapes = {name: x.shape for name, x in model.named_parameters()}

    def aliases(self, name: str) -> list[str]:
        return [name, *self._tied.get(name, ())]

    def wants(self, name: str) -> bool:
        """Whether transformers is to hand over this float weight."""
        return False

    def _check_shapes(self) -> None:
        """Checks the loaded shapes, which an older transformers skips if it has a quantizer."""
        for name, parameter in self.model.named_parameters():
            if parameter.shape != self._shapes.get(name, parameter.shape):
                raise GraphQuantError(
                    f"{name} has shape {[*parameter.shape]} in the checkpoint and "
                    f"{[*self._shapes[name]]} here. For ignore_mismatched_sizes, upgrade "
                    "transformers, or load the float model and call quantize_dynamic"
                )

    @abc.abstractmethod
    def complete(self) -> None:
        """Quantizes the layers, after transformers has loaded all that it knows of."""


class FromFloat(Loading):
    """A load of a float folder. It keeps each weight in a mapped file, and then quantizes.

    transformers takes it for a conversion op.
    """

    def __init__(self, model: PreTrainedModel, config: Config) -> None:
        super().__init__(model, config)
        self._spilled = _SpilledTensors()
        self._error: GraphQuantError | None = None
        self._mismatched: set[str] = set()

    def wants(self, name: str) -> bool:
        weights = [self.weights.get(alias) for alias in self.aliases(name)]
        return name not in self._mismatched and all(x and x.entry for x in weights)

    def convert(self, tensors: dict[str, Tensor | list[Tensor]], **_: object) -> dict[str, object]:
        converted: dict[str, object] = dict(tensors)
        # A checkpoint's tensor may have been split into several of the model's.
        for name in filter(self.wants, tensors):
            given = tensors[name]
            weight = given[0] if isinstance(given, list) else given
            if weight.shape != self.model.get_parameter_or_buffer(name).shape:
                # transformers then refuses it, or with `ignore_mismatched_sizes` makes a new one.
                self._mismatched.add(name)
                continue
            try:
                converted[name] = weight if self._error else self._spilled.mapped(weight)
            except GraphQuantError as error:
                # transformers would bury it in a report.
                self._error = error
        return converted

    def complete(self) -> None:
        self._spilled.close()
        if self._error:
            raise self._error
        self._check_shapes()
        quantize_layers(self.model, self.config, torch.int8, Fitter().fit, inplace=True)


class FromQuantized(Loading):
    """A load of a quantized folder. It reads the quantized weights itself."""

    def __init__(self, model: PreTrainedModel, config: Config, files: list[str] | None) -> None:
        self._dtype = model.config.dtype
        super().__init__(model, config)
        self._checkpoint = checkpoint = Checkpoint(files)
        self._entries = StateReader(checkpoint)
        self._saved_ties = {name: group for group in checkpoint.record.ties for name in group}
        self._keys = {name: key for name in self.weights if (key := self._saved_key(name))}
        self._hidden = {name for name, key in self._keys.items() if key in checkpoint.quantized}
        self._check_nothing_is_lost()
        self._hide()

    def _hide(self) -> None:
        """Keeps transformers from loading, tying or missing the quantized weights."""
        model, hidden = self.model, self._hidden
        for name in hidden:
            weight = self.weights[name]
            # What was saved is the derived weight, and not what `weight_norm` made it from.
            fix_weights(weight.module)
            _put(model, name, _stand_in(weight.tensor()))
        for name in hidden.intersection(getattr(model, "_keys_to_ignore_on_save", None) or ()):
            self._checkpoint.restore_dropped_scheme(self._keys[name], self._dtype)

        def drop_hidden(_: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
            for name in hidden:
                state.pop(prefix + name, None)

        self._hiding = model.register_state_dict_post_hook(drop_hidden)
        self._ignored = getattr(model, "_keys_to_ignore_on_load_unexpected", None)
        keys = "|".join(map(re.escape, {x for name in hidden for x in (name, self._keys[name])}))
        pattern = rf"^(?:{keys})(?:\.(?:{'|'.join(PARTS)}))?$"
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), pattern}
        self._all_tied = model.all_tied_weights_keys
        model.all_tied_weights_keys = {
            a: b for a, b in self._all_tied.items() if not hidden & {a, b}
        }

    def _spellings(self, name: str) -> list[str]:
        """Returns the name as a folder of this model with or without a head would have it."""
        prefix = f"{self.model.base_model_prefix}."
        return [name, prefix + name, name.removeprefix(prefix)]

    def _saved_key(self, name: str) -> str | None:
        keys = [key for alias in self.aliases(name) for key in self._spellings(alias)]
        keys += [tied for key in keys for tied in self._saved_ties.get(key, ())]
        checkpoint = self._checkpoint
        return next((key for key in keys if key in checkpoint or key in checkpoint.quantized), None)

    def _check_nothing_is_lost(self) -> None:
        saved = {layer.name for layer in self._checkpoint.record.quantized}
        for name, weight in self.weights.items():
            if name not in self._hidden and saved.intersection(self._spellings(weight.layer)):
                raise GraphQuantError(f"the checkpoint lacks {name}; copy or save the folder again")

    def _saved_dtype(self) -> torch.dtype | None:
        """Returns the saved model's `dtype`, which is that of its first float parameter."""
        keys = (self._saved_key(name) for name, _ in self.model.named_parameters())
        dtypes = (self._entries.dtype_of(key) for key in keys if key)
        return next((dtype for dtype in dtypes if dtype and dtype.is_floating_point), None)

    def _restore_float_dtypes(self) -> None:
        """Gives tensors their saved dtypes again, after transformers has cast most to one."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            key = self._saved_key(name)
            if key is None or name in self._hidden or not isinstance(tensor, Tensor):
                continue
            if tensor.is_floating_point() and self._entries.dtype_of(key) != tensor.dtype:
                tensor.data = self._checkpoint[key].clone()
        saved_dtypes = self._checkpoint.buffer_dtypes
        for name, buffer in self.model.named_buffers():
            if key := next((key for key in self._spellings(name) if key in saved_dtypes), None):
                buffer.data = buffer.data.to(saved_dtypes[key])

    def _dtype_after_cast(self, name: str) -> torch.dtype:
        """Returns the dtype that a float weight gets when the caller has asked for a cast."""
        plan_for = getattr(self.model, "_get_dtype_plan", None)
        patterns = plan_for(self._dtype) if plan_for else {}
        for glob, dtype in patterns.items():
            if re.search(glob.replace("*", ".*"), name):
                return dtype
        return self.model.get_parameter_or_buffer(name).dtype

    def complete(self) -> None:
        self._hiding.remove()
        self.model._keys_to_ignore_on_load_unexpected = self._ignored
        self.model.all_tied_weights_keys = self._all_tied
        keeps_dtypes = self._saved_dtype() == self._dtype
        if keeps_dtypes:
            self._restore_float_dtypes()
        reasons = {layer.name: layer.reason for layer in self._checkpoint.record.left_in_float}
        adopter = Adopter(self._entries, assign=True)
        # A tied weight is read once.
        read = functools.cache(self._checkpoint.weight)
        for name, weight in self.weights.items():
            if name not in self._hidden:
                weight.leave_in_float(reasons.get(weight.layer) or LOADED_IN_FLOAT)
                continue
            # Weights are tied if the folder holds them under one key.
            weight.key = self._keys[name]
            stored = read(weight.key)
            check_layer_takes(self._entries, weight, stored)
            dtype = stored.form.dtype if keeps_dtypes else self._dtype_after_cast(name)
            adopter.adopt(weight, stored, dtype)
        self._check_shapes()
        fill(self.planned)
        finish(self.model, self.planned, self.config)
