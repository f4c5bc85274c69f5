"""transformers' own server, on a quantized model that is compiled."""

from collections.abc import Callable

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import ModelLoader

from graph_quant import api
from graph_quant.hf.serving_threads import SharingRunner, can_be_shared


class CompilingLoader(ModelLoader):
    """The model's process unpickles this, and so imports the package that registers our weights."""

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
    """As its base does, it serves from the moment that it is made until it is stopped."""

    loader: ModelLoader

    def run(self) -> None:
        trusts_code = self.loader.trust_remote_code
        self.loader = CompilingLoader(device="cpu", trust_remote_code=trusts_code)
        super().run()
