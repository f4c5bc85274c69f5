"""transformers' own server, on a quantized model that is compiled."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import GenerateRunner

from graph_quant import api
from graph_quant.hf.loop.decoders import Decoders

_MOST_AT_ONCE = 8
# These kinds of RoPE write new frequencies to the model when a sequence grows long.
_CHANGING_ROPE = ("dynamic", "longrope")


def can_be_shared(model: PreTrainedModel) -> bool:
    """Whether no request leaves anything in the compiled model that another would read."""
    rope_types = " ".join(str(getattr(module, "rope_type", "")) for module in model.modules())
    if any(name in rope_types for name in _CHANGING_ROPE):
        return False
    # The native loop refuses a model that is changed by a step.
    prompt = torch.ones(1, 2, dtype=torch.int64)
    # The model's own config may ask for what only a real request brings, such as a tokenizer.
    plain = dict.fromkeys(["stop_strings", "token_healing", "max_length", "min_new_tokens"])
    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    model.generate(prompt, attention_mask=prompt, max_new_tokens=2, **plain, **greedy)
    decoders: Decoders = vars(model)["forward"].attachment(Decoders)
    return decoders.first() is not None


class _SharedModel:
    """A model that requests use at once. One with a seed runs alone, as a seed is global."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.whole, self.device = model, model.device
        self._entrance = threading.Lock()
        self._slots = threading.Semaphore(_MOST_AT_ONCE)

    @contextlib.contextmanager
    def turn(self, *, is_alone: bool) -> Iterator[None]:
        count = _MOST_AT_ONCE if is_alone else 1
        with self._entrance:
            for _ in range(count):
                self._slots.acquire()
        try:
            yield
        finally:
            self._slots.release(count)

    def generate(self, own_seed: int | None = None, **arguments: object) -> Tensor:
        with self.turn(is_alone=own_seed is not None):
            if own_seed is not None:
                torch.manual_seed(own_seed)
            tokens: Tensor = self.whole.generate(**arguments)
            return tokens


class SharingRunner(GenerateRunner):
    """A runner with several threads. The stock one has one, and no hook for more."""

    model: _SharedModel

    def __init__(
        self, model: PreTrainedModel, processor: object, send_results: Callable[..., None]
    ) -> None:
        super().__init__(_SharedModel(model), processor, send_results)
        for _ in range(_MOST_AT_ONCE - 1):
            threading.Thread(target=self._process_requests, daemon=True).start()

    def generate(
        self,
        request_id: int,
        inputs: dict[str, Tensor],
        generation_kwargs: dict[str, object],
        stream: bool,
    ) -> None:
        # The base would set the seed at once, while other requests draw from it.
        generation_kwargs["own_seed"] = generation_kwargs.pop("seed", None)
        super().generate(request_id, inputs, generation_kwargs, stream)

    def submit(
        self,
        request_id: int,
        function: Callable[..., object],
        args: tuple[object, ...],
        stream: bool,
    ) -> None:
        """Runs a function while no request does, since it may do anything with the model."""

        def run_alone(model: _SharedModel, *others: object, **keywords: object) -> object:
            with model.turn(is_alone=True):
                return function(model.whole, *others, **keywords)

        super().submit(request_id, run_alone, args, stream)


class CompilingLoader(ModelLoader):
    """A loader that compiles. Unpickling it registers our weights in the model's process."""

    def load_model_and_processor(
        self, model_id: str, on_progress: Callable[[dict[str, str]], None] | None = None
    ) -> tuple[PreTrainedModel, object]:
        model, processor = super().load_model_and_processor(model_id, on_progress)
        api.compile(model)
        # A model that takes images may keep their positions from one step to the next.
        is_for_text = isinstance(processor, PreTrainedTokenizerBase)
        if is_for_text and can_be_shared(model):
            # This process runs nothing but this model.
            model_manager.GenerateRunner = SharingRunner
        return model, processor


class Server(Serve):
    """A server that, like its base, runs from the moment that it is made until it is stopped."""

    loader: ModelLoader

    def run(self) -> None:
        trusts_code = self.loader.trust_remote_code
        self.loader = CompilingLoader(device="cpu", trust_remote_code=trusts_code)
        super().run()
