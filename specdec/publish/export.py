"""Write a head as an engine reads it, and give the command that serves it."""

import logging
import shlex
from pathlib import Path

import yaml

from specdec.errors import SpecdecError
from specdec.heads.io import save_head
from specdec.heads.mtp_checkpoint import write_back
from specdec.publish.engines import ENGINES, NATIVE, ServingEngine, parse_engine, warn_if_unchecked, warn_of_cautions
from specdec.publish.gguf_file import QUANTIZATIONS
from specdec.publish.gguf_heads import write_head
from specdec.publish.gguf_mtp import write_mtp
from specdec.publish.launch import MODELFILE, TARGET_GGUF, TRTLLM_OPTIONS, modelfile, ollama_name
from specdec.publish.source import MERGED_TARGET, ExportSource, new_folder, require_vacant

log = logging.getLogger(__name__)

FORMATS = (*ENGINES, NATIVE)


def export_head(
    head: str | Path,
    out: str | Path,
    format: str = "vllm",
    *,
    target: str | Path | None = None,
    draft_tokens: int | None = None,
    quantization: str | None = None,
    target_gguf: str | None = None,
    allow_pickle: bool = False,
) -> str:
    """Returns the shell command that serves `out`. Nothing is written for an engine that would draft differently.

    A `format` may name a release, as in `vllm==0.33`. Otherwise it is enough that some release runs the head.
    """
    if format.partition("==")[0].strip() not in FORMATS or quantization not in (None, *QUANTIZATIONS):
        raise SpecdecError(f"Use a format out of {', '.join(FORMATS)}, and quantization {' or '.join(QUANTIZATIONS)}.")
    key, engine = parse_engine("vllm" if format == NATIVE else format)
    warn_if_unchecked(engine)
    if not engine.reads_gguf and (quantization or target_gguf):
        raise SpecdecError("--quantization and --target-gguf are for llama.cpp. Leave them out, or use --format gguf.")
    found, path = ExportSource.find(head, target, allow_pickle), Path(out).expanduser().resolve()
    if format == NATIVE and found.config.specdec.native is None:
        raise SpecdecError(
            f"{head} was not trained from a target's own MTP weights, so it has no place in a checkpoint. "
            "Export it with --format vllm."
        )
    if (options := found.config.specdec.chat_options) and key in ("trtllm", "ollama", "lmstudio"):
        log.info(
            "%s has no flag for the head's chat options, so send them with each request: %s", engine.title, options
        )
    if engine.reads_gguf:
        target_gguf = target_gguf or (found.info.name if found.info.is_gguf else None)
        return _export_gguf(found, path, draft_tokens, quantization or "f16", target_gguf, key)
    return _export_folder(found, path, draft_tokens, engine.able(found.config, found.info, draft_tokens))


def _export_folder(found: ExportSource, out: Path, draft_tokens: int | None, engine: ServingEngine) -> str:
    origin = found.config.specdec
    if origin.native and found.info.adapter:
        raise SpecdecError(
            f"This head goes into a copy of {found.info.name}, which lacks the adapter {found.info.adapter.name}. "
            "Merge the adapter, as peft's merge_and_unload does, and name the merged model as --target."
        )
    plan, route = found.deployment(str(out), draft_tokens), engine.route(found.config, found.info, draft_tokens)
    engine.require_servable_name(found.config, str(out))
    command = shlex.join(route.command(plan))
    with new_folder(out) as folder:
        if origin.native:
            found.load()  # This refuses tensors that do not fit the target's own layers.
            write_back(found.info, origin.native, found.source.read(), folder)
        else:
            head, dtype = found.load()
            engine.route(head.config, found.info)  # Only its weights show that a head has its own embedding.
            if route.adapt:
                route.adapt(head)
            save_head(head, folder, found.serving_dtype if engine.keeps_saved_dtype else dtype)
        if route.options:
            options = yaml.safe_dump({"speculative_config": route.options(plan)}, sort_keys=False)
            (folder / TRTLLM_OPTIONS).write_text(options, encoding="utf-8")
    if found.info.adapter:
        log.info("%s stands for the target with the adapter %s merged in.", MERGED_TARGET, found.info.adapter.name)
    needed = engine.needed(found.config, found.info, draft_tokens)
    if needed and engine.releases[-1] not in engine.running(found.config, found.info, draft_tokens):
        log.warning("This head needs %s. Its newest release, %s, does not run it.", needed, engine.releases[-1])
    log.info("Wrote %s. Serve it in %s with:", out, needed or engine.title)
    return command


def _export_gguf(
    found: ExportSource, out: Path, draft_tokens: int | None, quantization: str, target_gguf: str | None, key: str
) -> str:
    engine, name = ENGINES[key], f"head-{quantization}.gguf"
    route = engine.route(found.config, found.info, draft_tokens)
    warn_of_cautions(engine, found.config, found.info)
    if key != "ollama" and out.suffix != ".gguf":
        require_vacant(out)
        out /= name
    if key != "ollama" and out.exists():
        raise SpecdecError(f"{out} already exists. Name a new file.")

    def write(path: Path) -> None:
        if found.config.specdec.native:
            write_mtp(found, target_gguf, path, quantization)
        else:
            write_head(found.load()[0], found.info, path, quantization)

    plan = found.deployment(str(out), draft_tokens)._replace(target=target_gguf or TARGET_GGUF)
    commands = [route.command(plan)]
    if key == "ollama":
        # Ollama reads a relative path from the Modelfile's folder. Anything that is no file is one of its models.
        if target_gguf and (file := Path(target_gguf).expanduser()).is_file():
            plan = plan._replace(target=str(file.absolute()))
        with new_folder(out) as folder:
            (folder / MODELFILE).write_text(modelfile(plan, name), encoding="utf-8")
            write(folder / name)
        commands.append(["ollama", "run", ollama_name(plan)])
    else:
        write(out)
    if target_gguf is None and key != "lmstudio":
        place = f" in {out / MODELFILE}" if key == "ollama" else ""
        log.info("%s%s stands for a GGUF file of %s.", TARGET_GGUF, place, found.config.specdec.describe_target())
    verb = "Add it to LM Studio, where it is chosen as the target's draft sidecar," if key == "lmstudio" else None
    log.info("Wrote %s. %s with:", out, verb or f"Serve it in {engine.title}")
    return " && ".join(map(shlex.join, commands))
