"""A vLLM worker extension that reloads the draft head's weights while the server runs.

It imports nothing from specdec, so a copy of this file on vLLM's path is enough.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file


class HeadReloader:
    """The class for `--worker-extension-cls`, which vLLM mixes into its worker."""

    def reload_head(self: Any) -> str:
        """Reload the draft model's weights from its configured folder, and return that folder.

        It takes no path, so that a caller cannot make the server read other files.
        """
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import (
            finalize_layerwise_reload,
            initialize_layerwise_reload,
        )

        speculative_config = self.vllm_config.speculative_config
        draft_model = self.model_runner.get_draft_model()
        folder = Path(speculative_config.model).resolve()
        weights = load_file(folder / "model.safetensors")
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(draft_model)
            draft_model.load_weights(weights.items())
            finalize_layerwise_reload(draft_model, speculative_config.draft_model_config)
        return str(folder)
