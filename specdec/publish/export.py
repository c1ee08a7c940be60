"""Write a head in the format that a serving engine reads, and return the command to serve it."""

import logging
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.heads.io import save_head
from specdec.heads.mtp_checkpoint import write_mtp_checkpoint
from specdec.publish.gguf_file import QUANTIZATIONS
from specdec.publish.gguf_heads import write_head
from specdec.publish.gguf_mtp import write_mtp
from specdec.publish.source import ExportSource, creating_folder, require_vacant
from specdec.serving_engines.base import NATIVE, ServingEngine
from specdec.serving_engines.deployment import MERGED_TARGET, TARGET_GGUF, serving_dtype
from specdec.serving_engines.registry import ENGINES, default_engine, get_engine
from specdec.serving_engines.support import warn_if_unchecked, warn_of_cautions

log = logging.getLogger(__name__)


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
    """Write `head` to `out` for a serving engine, and return the shell command that serves it.

    If the engine would draft differently from specdec, this raises a `SpecdecError` and writes
    nothing. `format` may name a release, as in `vllm==0.33`. Otherwise it is enough that some
    release runs the head. `quantization` and `target_gguf` are for engines that read GGUF files.
    """
    formats = (*ENGINES, NATIVE)
    is_known_format = format.partition("==")[0].strip() in formats
    if not is_known_format or quantization not in (None, *QUANTIZATIONS):
        raise SpecdecError(
            f"Use a format out of {', '.join(formats)}, and quantization "
            f"{' or '.join(QUANTIZATIONS)}."
        )
    engine = default_engine() if format == NATIVE else get_engine(format)
    warn_if_unchecked(engine)
    if not engine.reads_gguf and (quantization or target_gguf):
        raise SpecdecError(
            "--quantization and --target-gguf are for llama.cpp. Leave them out, or use "
            "--format gguf."
        )

    source = ExportSource.find(head, target, allow_pickle)
    provenance = source.config.specdec
    out = Path(out).expanduser().resolve()
    if format == NATIVE and provenance.native is None:
        raise SpecdecError(
            f"{head} was not trained from a target's own MTP weights, so it has no place in a "
            "checkpoint. Export it with --format vllm."
        )
    if provenance.chat_options and not engine.takes_chat_options:
        log.info(
            "%s has no flag for the head's chat options, so send them with each request: %s",
            engine.title,
            provenance.chat_options,
        )

    if engine.reads_gguf:
        if not target_gguf:
            target_gguf = source.info.name if source.info.is_gguf else None
        return _export_gguf(source, out, engine, draft_tokens, quantization or "f16", target_gguf)
    engine = engine.at_supporting_release(source.config, source.info, draft_tokens)
    return _export_safetensors(source, out, engine, draft_tokens)


def _export_safetensors(
    source: ExportSource, out: Path, engine: ServingEngine, draft_tokens: int | None
) -> str:
    """Write the head as a Hugging Face folder, and return the shell command that serves it.

    For a native MTP head, the folder is a copy of the target with the trained tensors in it.
    """
    config = source.config
    info = source.info
    native_layout = config.specdec.native
    if native_layout and info.adapter:
        raise SpecdecError(
            f"This head goes into a copy of {info.name}, which lacks the adapter "
            f"{info.adapter.name}. Merge the adapter, as peft's merge_and_unload does, and name "
            "the merged model as --target."
        )
    deployment = source.deployment(str(out), draft_tokens)
    route = engine.route(config, info, draft_tokens)
    engine.require_servable_name(config, str(out))

    with creating_folder(out) as folder:
        # Loading also rejects tensors that do not fit the target's own layers.
        head, saved_dtype = source.load()
        if native_layout:
            write_mtp_checkpoint(info, native_layout, source.files.read(), folder)
        else:
            # Check again, because only its weights show that a head has its own embedding.
            engine.route(head.config, info)
            if route.adapt:
                route.adapt(head)
            dtype = serving_dtype(info) if engine.keeps_saved_dtype else saved_dtype
            save_head(head, folder, dtype)
        if engine.config_file:
            text = engine.config_text(config, deployment)
            (folder / engine.config_file).write_text(text, encoding="utf-8")

    if info.adapter:
        log.info(
            "%s stands for the target with the adapter %s merged in.",
            MERGED_TARGET,
            info.adapter.name,
        )
    requirement = engine.release_requirement(config, info, draft_tokens)
    supporting = engine.supporting_releases(config, info, draft_tokens)
    if requirement and engine.releases[-1] not in supporting:
        log.warning(
            "This head needs %s. Its newest release, %s, does not run it.",
            requirement,
            engine.releases[-1],
        )
    log.info("Wrote %s. Serve it in %s with:", out, requirement or engine.title)
    return engine.command_after_export(config, deployment)


def _export_gguf(
    source: ExportSource,
    out: Path,
    engine: ServingEngine,
    draft_tokens: int | None,
    quantization: str,
    target_gguf: str | None,
) -> str:
    """Write the head as a GGUF file, and return the shell command that serves it.

    `out` is the file itself if it ends in `.gguf` and the engine needs no settings file.
    Otherwise it is a new folder for the file.
    """
    config = source.config
    filename = f"head-{quantization}.gguf"
    engine.route(config, source.info, draft_tokens)
    warn_of_cautions(engine, config, source.info)
    if engine.exports_single_file:
        if out.suffix != ".gguf":
            require_vacant(out)
            out /= filename
        if out.exists():
            raise SpecdecError(f"{out} already exists. Name a new file.")

    deployment = source.deployment(str(out), draft_tokens)
    deployment = deployment._replace(target=target_gguf or TARGET_GGUF, head_file=filename)
    if engine.config_file:
        # The engine resolves a relative path against the settings file's folder. A name that is
        # not a file is left alone, since it may be one of the engine's installed models.
        if target_gguf and Path(target_gguf).expanduser().is_file():
            deployment = deployment._replace(target=str(Path(target_gguf).expanduser().absolute()))
        with creating_folder(out) as folder:
            text = engine.config_text(config, deployment)
            (folder / engine.config_file).write_text(text, encoding="utf-8")
            _write_gguf(source, folder / filename, quantization, target_gguf)
    else:
        _write_gguf(source, out, quantization, target_gguf)

    if target_gguf is None and engine.names_target:
        location = f" in {out / engine.config_file}" if engine.config_file else ""
        target_name = config.specdec.describe_target()
        log.info("%s%s stands for a GGUF file of %s.", TARGET_GGUF, location, target_name)
    log.info("Wrote %s. %s with:", out, engine.export_hint)
    return engine.command_after_export(config, deployment)


def _write_gguf(
    source: ExportSource, path: Path, quantization: str, target_gguf: str | None
) -> None:
    """Write the head's GGUF file. Only a native MTP head needs the target's, `target_gguf`."""
    if source.config.specdec.native:
        write_mtp(source, target_gguf, path, quantization)
    else:
        head, _ = source.load()
        write_head(head, source.info, path, quantization)
