"""transformers' `generate`: its supported heads, and the short programs that run them."""

import json
import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from specdec.engine.requests import RequestParams
from specdec.errors import SpecdecError
from specdec.heads.config import HeadConfig
from specdec.serving_engines import rules
from specdec.serving_engines.base import NATIVE, Route, ServingEngine, route_name
from specdec.serving_engines.deployment import Deployment
from specdec.serving_engines.rules import OTHER_TARGET, USE_EAGLE3, Incompatibility
from specdec.serving_engines.training_free import TrainingFreeSpec
from specdec.target.info import TargetInfo

OLDEST_RELEASE = "5.17"
"""The first release of transformers in which the exported code runs."""
CUSTOM_GENERATE_KINDS = ("eagle3", "peagle")

Program = Callable[[Deployment], list[str]]
"""Builds the statements of a Python program that answers one prompt."""


# Programs


def _literal(value: Any) -> str:
    """Return Python's literal for a value. A string gets double quotes, to suit a shell's `'`."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _program(deployment: Deployment, keywords: str, draft_model: str = "") -> list[str]:
    """Return the statements that load the target, and call `generate` with these `keywords`.

    `draft_model` is the auto class that loads `deployment.head` as `draft`, if one is needed.
    """
    source = _literal(deployment.target)
    if deployment.revision:
        source += f", revision={_literal(deployment.revision)}"
    chat_keywords = 'add_generation_prompt=True, return_tensors="pt"'
    if deployment.template_options:
        chat_keywords += f", **{_literal(dict(deployment.template_options))}"
    classes = sorted({"AutoModelForCausalLM", "AutoTokenizer", draft_model} - {""})
    load_draft = f"{draft_model}.from_pretrained({_literal(deployment.head)}, dtype=model.dtype)"
    return [
        f"from transformers import {', '.join(classes)}",
        f"tokenizer = AutoTokenizer.from_pretrained({source})",
        f"model = AutoModelForCausalLM.from_pretrained({source})",
        *([f"draft = {load_draft}"] if draft_model else []),
        'messages = [{"role": "user", "content": "What is 12 times 34?"}]',
        f"inputs = tokenizer.apply_chat_template(messages, {chat_keywords})",
        f"output = model.generate(**inputs, max_new_tokens=128, {keywords})",
        "print(tokenizer.decode(output[0]))",
    ]


def _custom_generate(deployment: Deployment, extra_keywords: str = "") -> list[str]:
    """Return the program that runs a head with the code in its folder."""
    keywords = f"custom_generate={_literal(deployment.head)}, trust_remote_code=True"
    return _program(deployment, keywords + extra_keywords)


def _dflash(deployment: Deployment) -> list[str]:
    """Return the program that runs a DFlash head as transformers' own class."""
    return _program(deployment, 'assistant_model=draft, speculation_type="dflash"', "AutoModel")


def _assisted(deployment: Deployment) -> list[str]:
    """Return the program that runs Gemma's assistant, or a draft model, in assisted generation."""
    statements = _program(deployment, "assistant_model=draft", "AutoModelForCausalLM")
    # The draft length is read from the assistant's generation config, and not from the call.
    statements.insert(
        -2, f"draft.generation_config.num_assistant_tokens = {deployment.draft_tokens}"
    )
    return statements


def _native_mtp(deployment: Deployment) -> list[str]:
    """Return the program that runs a checkpoint with the MTP module that it contains."""
    revision = deployment.revision if deployment.head == deployment.target else None
    return _program(deployment._replace(target=deployment.head, revision=revision), "use_mtp=True")


def _as_command(statements: list[str]) -> list[str]:
    """Return the arguments that run a program from a shell."""
    return ["python", "-c", "; ".join(statements)]


def _command(program: Program, deployment: Deployment) -> list[str]:
    """Return the arguments that run `program` for a deployment."""
    return _as_command(program(deployment))


# Rules


def _has_one_residual_stream(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a target whose layers do not read a single hidden state for each token."""
    if not info.mixes_streams:
        return None
    return Incompatibility("It cannot record the states of several residual streams", OTHER_TARGET)


def _fits_dflash_class(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a DFlash head that `MuseGlimmerAssistantModel` would give other inputs than ours."""
    if config.target_hidden_size:
        reason = "Its DFlash class needs a head of the target's hidden size"
        return Incompatibility(reason, rules.FROM_SCRATCH)
    if info.config.model_type.startswith("gemma"):
        return Incompatibility("It would give DFlash Gemma's scaled embeddings", USE_EAGLE3)
    if config.taps[-1] >= info.layers:
        reason = "It has the last layer's output only after the final norm"
        return Incompatibility(reason, f"End head.taps at {info.layers - 1} or below")
    return None


def _finds_mtp_weights(config: HeadConfig, info: TargetInfo) -> Incompatibility | None:
    """Fail a native MTP module that `use_mtp` would not find in the target's checkpoint.

    It takes the tensors that the target's class ignores, which are listed by layer number.
    """
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(info.config), None)
    patterns = getattr(model_class, "_keys_to_ignore_on_load_unexpected", None) or ()
    tensor = f"model.layers.{info.layers}.enorm.weight"
    is_found = any(re.search(pattern, tensor) for pattern in patterns)
    if is_found and hasattr(info.config, "num_mtp_layers"):
        return None
    reason = f"It loads no MTP module for {info.config.model_type} targets of {info.layers} layers"
    return Incompatibility(reason, USE_EAGLE3)


_PROGRAMS: dict[str, Program] = {
    **dict.fromkeys(CUSTOM_GENERATE_KINDS, _custom_generate),
    "dflash": _dflash,
    "assistant": _assisted,
    NATIVE: _native_mtp,
}
_DFLASH_RULES = (
    _has_one_residual_stream,
    _fits_dflash_class,
    rules.shares_embedding,
    rules.shares_lm_head,
    rules.reads_layer_outputs,
    *rules.BIDIRECTIONAL_BLOCK,
    rules.FIRST_SLOT_IS_ROOT,
    rules.NO_ATTENTION_BIAS,
)
_CUSTOM_GENERATE = Route(partial(_command, _custom_generate), (_has_one_residual_stream,))
_ROUTES = {
    **dict.fromkeys(CUSTOM_GENERATE_KINDS, _CUSTOM_GENERATE),
    "dflash": Route(partial(_command, _dflash), _DFLASH_RULES, needs_full_block=True),
    "assistant": Route(partial(_command, _assisted)),
    NATIVE: Route(partial(_command, _native_mtp), (_finds_mtp_weights,)),
}


class Transformers(ServingEngine):
    """transformers' `generate`, which runs in the user's own process and has no server."""

    key = "transformers"
    title = "transformers"
    routes = _ROUTES
    runs_in_python = True

    @staticmethod
    def uses_custom_generate(config: HeadConfig) -> bool:
        """Return whether the head runs on the code in its folder, and not on a built-in class."""
        return route_name(config) in CUSTOM_GENERATE_KINDS

    @property
    def export_hint(self) -> str:
        """What the command that an export prints is for, as the words before "with:"."""
        return "Run it in transformers"

    def needs_export(self, config: HeadConfig) -> bool:
        """Return whether the published folder is not in the layout that transformers loads."""
        return route_name(config) in ("dflash", NATIVE)

    def incompatibilities(
        self, config: HeadConfig, info: TargetInfo, draft_tokens: int | None = None
    ) -> list[Incompatibility]:
        """List the ways in which it would draft differently, a longer MTP draft among them."""
        failures = super().incompatibilities(config, info, draft_tokens)
        if not failures and route_name(config) == NATIVE and (draft_tokens or 1) > 1:
            return [Incompatibility("It drafts one token with an MTP module", "Draft 1 token")]
        return failures

    def require_params(self, requests: Sequence[RequestParams]) -> None:
        """Raise a `SpecdecError` for requests that it cannot speculate on, a batch among them."""
        if any(params.batch_size > 1 for params in requests):
            raise SpecdecError("It speculates on one sequence at a time.")
        super().require_params(requests)

    def python_example(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return a Python program, a statement on each line, that answers a prompt with a head."""
        return "\n".join(_PROGRAMS[route_name(config)](deployment))

    def command_after_export(self, config: HeadConfig, deployment: Deployment) -> str:
        """Return the shell command that runs an export, with any draft length that was chosen."""
        if deployment.draft_tokens == config.specdec.depth or not self.uses_custom_generate(config):
            return super().command_after_export(config, deployment)
        keywords = f", draft_tokens={deployment.draft_tokens}"
        return shlex.join(_as_command(_custom_generate(deployment, keywords)))

    def head_command(self, config: HeadConfig, deployment: Deployment, flags: list[str]) -> str:
        """Return the shell command that drafts exactly as many tokens as an evaluated setting."""
        if not self.uses_custom_generate(config):
            return super().head_command(config, deployment, flags)
        keywords = f", draft_tokens={deployment.draft_tokens}, draft_confidence=0"
        return shlex.join(_as_command(_custom_generate(deployment, keywords)))

    def training_free_command(
        self, drafter: TrainingFreeSpec, deployment: Deployment, info: TargetInfo, flags: list[str]
    ) -> str:
        """Return the shell command that runs a draft model or prompt lookup."""
        if drafter.kind == "model":
            if drafter.is_cross_vocab:
                raise SpecdecError("It translates between vocabularies in another way.")
            return shlex.join(_command(_assisted, deployment._replace(head=drafter.draft_model)))
        lookup = drafter.as_common_ngram()
        if min(lookup.orders) > 1:
            raise SpecdecError("Its prompt lookup always falls back to a match of one token.")
        keywords = (
            f"prompt_lookup_num_tokens={deployment.draft_tokens}, "
            f"max_matching_ngram_size={lookup.n}"
        )
        return shlex.join(_as_command(_program(deployment, keywords)))
