"""The two ways that `from_pretrained` fills a quantized model.

Either way the model stays a float one while transformers loads it, and a stand-in with no memory
takes each quantized weight's place. So its renaming, tying and initializing work as ever.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Config
from graph_quant.eager.adoption import check_fit, forms_of
from graph_quant.eager.convert import fill, finish
from graph_quant.eager.derived import fix_weights
from graph_quant.eager.plan import Job, joined, plan, ties_of
from graph_quant.hf.checkpoint import Checkpoint
from graph_quant.quant.entries import Entries, is_equal
from graph_quant.quant.weight import PARTS, QuantizedWeight
from graph_quant.record import LOADED_IN_FLOAT


def _put(model: Any, name: str, tensor: Tensor) -> None:
    owner, _, part = name.rpartition(".")
    setattr(model.get_submodule(owner), part, tensor)


def _stand_in(weight: Tensor) -> nn.Parameter:
    zero = torch.zeros((), dtype=weight.dtype, device="cpu")
    stand_in = nn.Parameter(zero.expand(weight.shape))
    vars(stand_in)["_is_hf_initialized"] = True
    return stand_in


class _Loading:
    def __init__(self, model: Any, config: Config) -> None:
        # transformers ties them only after loading, and the plan must see the ties.
        for target, source in model.all_tied_weights_keys.items():
            _put(model, target, model.get_parameter_or_buffer(source))
        self.model, self.config = model, config
        self.jobs, self.ties = plan(model, config), ties_of(model)
        self.names = {joined(job.record.name, x): (job, x) for job in self.jobs for x in job.keys}
        self._tied = {name: group for group in self.ties for name in group}
        self._shapes = {name: x.shape for name, x in model.named_parameters()}

    def aliases(self, name: str) -> list[str]:
        return [name, *self._tied.get(name, ())]

    def wants(self, name: str) -> bool:
        """Whether transformers is to hand over this float weight."""
        return False

    def weight_for(self, job: Job, part: str) -> QuantizedWeight:
        raise NotImplementedError

    def _check_shapes(self) -> None:
        """An older transformers checks none where there is a quantizer."""
        for name, parameter in self.model.named_parameters():
            if parameter.shape != self._shapes.get(name, parameter.shape):
                raise GraphQuantError(
                    f"{name} has shape {[*parameter.shape]} in the checkpoint and "
                    f"{[*self._shapes[name]]} here. For ignore_mismatched_sizes, upgrade "
                    "transformers, or load the float model and call quantize_dynamic"
                )

    def complete(self) -> None:
        self._check_shapes()
        fill(self.jobs, self.weight_for)
        finish(self.model, self.jobs, self.ties, self.config)


class FromFloat(_Loading):
    """Quantizes each weight as it is read. transformers takes it for a conversion op."""

    def __init__(self, model: Any, config: Config) -> None:
        super().__init__(model, config)
        self._weights: dict[str, dict[Job, QuantizedWeight]] = {}
        self._error: GraphQuantError | None = None
        self._mismatched: set[str] = set()

    def _jobs_of(self, name: str) -> list[Any]:
        return [self.names.get(alias, (None, "")) for alias in dict.fromkeys(self.aliases(name))]

    def wants(self, name: str) -> bool:
        """A weight that some layer keeps in float is loaded so, and quantized at the end."""
        if name in self._mismatched:
            return False
        return all(job and job.scheme and not job.is_derived for job, _ in self._jobs_of(name))

    def convert(self, tensors: dict[str, Any], **_: Any) -> dict[str, Any]:
        # A checkpoint's tensor may have been split into several of the model's.
        for name in [*filter(self.wants, tensors)]:
            given = tensors[name][0] if isinstance(tensors[name], list) else tensors[name]
            if given.shape != self.model.get_parameter_or_buffer(name).shape:
                # transformers then refuses it, or with `ignore_mismatched_sizes` makes a new one.
                self._mismatched.add(name)
                continue
            tensors[name] = _stand_in(given)
            try:
                self._quantize(name, given)
            except GraphQuantError as error:
                # transformers would bury it in a report.
                self._error = self._error or error
        return tensors

    def _quantize(self, name: str, weight: Tensor) -> None:
        by_scheme: dict[Any, QuantizedWeight] = {}
        for job, part in self._jobs_of(name):
            if (way := (job.scheme, job.keys[part])) not in by_scheme:
                job.check(part, weight)
                by_scheme[way] = job.quantize(weight)
            self._weights.setdefault(name, {})[job] = by_scheme[way]

    def _read(self, job: Job, part: str) -> QuantizedWeight | None:
        aliases = self.aliases(joined(job.record.name, part))
        return next((self._weights[name][job] for name in aliases if name in self._weights), None)

    def weight_for(self, job: Job, part: str) -> QuantizedWeight:
        if weight := self._read(job, part):
            return weight
        job.check(part, getattr(job.layer, part))
        return job.quantize(getattr(job.layer, part))

    def complete(self) -> None:
        if self._error:
            raise self._error
        # Where the checkpoint has two different tensors, transformers does not tie them.
        for name, (job, part) in self.names.items():
            first, first_part = self._jobs_of(self.aliases(name)[-1])[0]
            if first and job.scheme == first.scheme and name in self._tied:
                ours, theirs = self._read(job, part), self._read(first, first_part)
                same = getattr(job.layer, part) is getattr(first.layer, first_part)
                if not (is_equal(ours, theirs) if ours else same):
                    job.keys[part] = object()
        super().complete()


class FromQuantized(_Loading):
    """Reads the quantized weights itself, and hides them from transformers."""

    def __init__(self, model: Any, config: Config, files: list[str] | None) -> None:
        self._dtype = model.config.dtype
        super().__init__(model, config)
        self._checkpoint = checkpoint = Checkpoint(files)
        self._saved_ties = {name: group for group in checkpoint.record.ties for name in group}
        self._keys = {name: key for name in self.names if (key := self._saved_key(name))}
        hidden = {name for name, key in self._keys.items() if key in checkpoint.quantized}
        self._check_nothing_is_lost(hidden)

        for name in hidden:
            job, part = self.names[name]
            # What was saved is the derived weight, and not what `weight_norm` made it from.
            fix_weights(job.layer)
            _put(model, name, _stand_in(getattr(job.layer, part)))
        for name in hidden.intersection(model._keys_to_ignore_on_save or ()):
            checkpoint.restore_dropped_scheme(self._keys[name], self._dtype)

        def hide(_: Any, state: dict[str, Any], prefix: str, __: Any) -> None:
            for name in hidden:
                state.pop(prefix + name, None)

        self._hiding = model.register_state_dict_post_hook(hide)
        self._ignored = model._keys_to_ignore_on_load_unexpected
        keys = "|".join(map(re.escape, {x for name in hidden for x in (name, self._keys[name])}))
        pattern = rf"^(?:{keys})(?:\.(?:{'|'.join(PARTS)}))?$"
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored or ()), pattern}
        self._all_tied = model.all_tied_weights_keys
        model.all_tied_weights_keys = {
            a: b for a, b in self._all_tied.items() if not hidden & {a, b}
        }
        self._hidden = hidden

    def _spellings(self, name: str) -> list[str]:
        """The folder may be that of the same model with or without a head."""
        prefix = f"{self.model.base_model_prefix}."
        return [name, prefix + name, name.removeprefix(prefix)]

    def _saved_key(self, name: str) -> str | None:
        keys = [key for alias in self.aliases(name) for key in self._spellings(alias)]
        keys += [tied for key in keys for tied in self._saved_ties.get(key, ())]
        known = (
            key for key in keys if key in self._checkpoint or key in self._checkpoint.quantized
        )
        return next(known, None)

    def _check_nothing_is_lost(self, hidden: set[str]) -> None:
        saved = {layer.name for layer in self._checkpoint.record.quantized}
        for name, (job, _) in self.names.items():
            if name not in hidden and saved.intersection(self._spellings(job.record.name)):
                raise GraphQuantError(f"the checkpoint lacks {name}; copy or save the folder again")

    def _saved_dtype(self) -> torch.dtype | None:
        """What the saved model's `dtype` was: that of its first float parameter."""
        keys = (self._saved_key(name) for name, _ in self.model.named_parameters())
        dtypes = (self._checkpoint.dtype_of(key) for key in keys if key)
        return next((dtype for dtype in dtypes if dtype and dtype.is_floating_point), None)

    def _restore_float_dtypes(self) -> None:
        """transformers casts all to one dtype, but for the layers that it keeps in float32."""
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            key = self._saved_key(name)
            if key is None or name in self._hidden or not isinstance(tensor, Tensor):
                continue
            if tensor.is_floating_point() and self._checkpoint.dtype_of(key) != tensor.dtype:
                tensor.data = self._checkpoint[key].clone()
        saved_dtypes = self._checkpoint.buffer_dtypes
        for name, buffer in self.model.named_buffers():
            if key := next((key for key in self._spellings(name) if key in saved_dtypes), None):
                buffer.data = buffer.data.to(saved_dtypes[key])

    def _dtype_after_cast(self, name: str) -> torch.dtype:
        """Where the caller has asked for another dtype, it is the one that a float weight gets."""
        patterns = self.model._get_dtype_plan(self._dtype)
        kept = (
            dtype for glob, dtype in patterns.items() if re.search(glob.replace("*", ".*"), name)
        )
        dtype: torch.dtype = next(kept, self.model.get_parameter_or_buffer(name).dtype)
        return dtype

    def weight_for(self, job: Job, part: str) -> QuantizedWeight:
        return self._weights[self._keys[joined(job.record.name, part)]].with_form(
            dtype=self._dtypes[job]
        )

    def complete(self) -> None:
        self._hiding.remove()
        self.model._keys_to_ignore_on_load_unexpected = self._ignored
        self.model.all_tied_weights_keys = self._all_tied
        self._weights = {
            key: self._checkpoint.weight(key) for key in {self._keys[x] for x in self._hidden}
        }
        keeps_dtypes = self._saved_dtype() == self._dtype
        if keeps_dtypes:
            self._restore_float_dtypes()
        reasons = {layer.name: layer.reason for layer in self._checkpoint.record.left_in_float}
        self._dtypes = {}
        for name, (job, part) in self.names.items():
            job.scheme = None
            if name in self._hidden:
                key, built = self._keys[name], forms_of(job.layer)[part]
                check_fit(Entries({}), key, self._weights[key], job.layer, built)
                job.keys[part], job.scheme = key, self._weights[key].scheme
                saved_dtype = self._weights[key].form.dtype
                self._dtypes[job] = saved_dtype if keeps_dtypes else self._dtype_after_cast(name)
            else:
                job.record.reason = reasons.get(job.record.name, LOADED_IN_FLOAT)
        super().complete()
