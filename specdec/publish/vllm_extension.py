"""A worker extension for vLLM, which reloads its head. It imports nothing of specdec, so a copy will do."""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file


class HeadReloader:
    """vLLM mixes this into its worker. The method takes no path, so a caller cannot have other files read."""

    def reload_head(self: Any) -> str:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

        speculation, model = self.vllm_config.speculative_config, self.model_runner.get_draft_model()
        folder = Path(speculation.model).resolve()
        weights = load_file(folder / "model.safetensors")
        with set_current_vllm_config(self.vllm_config):
            initialize_layerwise_reload(model)
            model.load_weights(weights.items())
            finalize_layerwise_reload(model, speculation.draft_model_config)
        return str(folder)
