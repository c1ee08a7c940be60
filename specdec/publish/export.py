"""Write a head in the format that a serving engine reads, and return the command to serve it."""

import logging
from pathlib import Path

from specdec.errors import SpecdecError
from specdec.heads.base import Head
from specdec.heads.io import save_head
from specdec.heads.mtp_checkpoint import write_mtp_checkpoint
from specdec.publish.for_transformers import save_for_transformers
from specdec.publish.gguf_file import QUANTIZATIONS
from specdec.publish.gguf_heads import HeadConverter, write_gguf
from specdec.publish.merged_target import with_merged_target
from specdec.publish.source import ExportSource, creating_folder, require_vacant
from specdec.serving_engines.base import NATIVE, ServingEngine
from specdec.serving_engines.deployment import MERGED_TARGET, TARGET_GGUF, serving_dtype
from specdec.serving_engines.registry import ENGINES, default_engine, get_engine
from specdec.serving_engines.support import warn_if_unchecked, warn_of_cautions

log = logging.getLogger(__name__)


def _refuse_conversion(source: ExportSource) -> Head:
    """Stand in for the conversion, which is part of the training package, and raise an error."""
    raise SpecdecError("This head must be converted for llama.cpp. Call specdec.export_head.")


def export_head(
    head: str | Path,
    out: str | Path,
    format: str = "vllm",
    *,
    target: str | Path | None = None,
    draft_tokens: int | None = None,
    quantization: str | None = None,
    target_gguf: str | None = None,
    merged_target: str | Path | None = None,
    allow_pickle: bool = False,
    convert: HeadConverter = _refuse_conversion,
) -> str:
    """Write `head` to `out` for a serving engine, and return the shell command that serves it.

    If the engine would draft differently from specdec, this raises a `SpecdecError` and writes
    nothing. `format` may name a release, as in `vllm==0.33`. Otherwise it is enough that some
    release runs the head. `quantization`, `target_gguf` and `convert` are for engines that read
    GGUF files. `merged_target` is a folder to write the target to, with its adapter merged in.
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

    engine = engine.at_supporting_release(source.config, source.info, draft_tokens)
    if merged_target is not None:
        # Merging takes long, so what would refuse the export comes first.
        engine.route(source.config, source.info, draft_tokens)
        require_vacant(out)
        source = with_merged_target(source, merged_target)
    if engine.reads_gguf:
        if not target_gguf:
            target_gguf = source.info.name if source.info.is_gguf else None
        quantization = quantization or "f16"
        return _export_gguf(source, out, engine, draft_tokens, quantization, target_gguf, convert)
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
            f"{info.adapter.name}. Add --merged-target DIR, or name the merged model as --target."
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
            save = save_for_transformers if engine.runs_in_python else save_head
            save(head, folder, dtype)
        if engine.config_file:
            text = engine.config_text(config, deployment)
            (folder / engine.config_file).write_text(text, encoding="utf-8")

    if info.adapter:
        log.info(
            "%s stands for the target with the adapter %s merged in. To write it, add "
            "--merged-target DIR.",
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
    hint = f"Serve it in {requirement}" if requirement else engine.export_hint
    log.info("Wrote %s. %s with:", out, hint)
    return engine.command_after_export(config, deployment)


def _export_gguf(
    source: ExportSource,
    out: Path,
    engine: ServingEngine,
    draft_tokens: int | None,
    quantization: str,
    target_gguf: str | None,
    convert: HeadConverter,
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
            write_gguf(source, folder / filename, quantization, target_gguf, convert)
    else:
        write_gguf(source, out, quantization, target_gguf, convert)

    if target_gguf is None and engine.names_target:
        location = f" in {out / engine.config_file}" if engine.config_file else ""
        target_name = config.specdec.describe_target()
        log.info("%s%s stands for a GGUF file of %s.", TARGET_GGUF, location, target_name)
    log.info("Wrote %s. %s with:", out, engine.export_hint)
    return engine.command_after_export(config, deployment)
