"""Former names of what is now in `specdec.serving_engines`, until their importers have moved."""

from specdec.serving_engines.vllm import Vllm

vllm_plain = Vllm().baseline_command
