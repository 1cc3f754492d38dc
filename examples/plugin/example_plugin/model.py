"""An architecture that the engine does not know."""

from torch import Tensor

from model_executor.models.llama import Llama


class SharpLlama(Llama):
    """Llama with its logits doubled."""

    def logits(self, hidden: Tensor) -> Tensor:
        return 2 * super().logits(hidden)
