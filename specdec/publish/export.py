"""Write a head as an engine reads it, and give the command that serves it."""

import logging
import shlex
from pathlib import Path

import yaml

from specdec.errors import SpecdecError
from specdec.heads.io import save_head
from specdec.heads.mtp_checkpoint import write_back
from specdec.publish.engines import ENGINES, NATIVE, Engine, parse_engine, warn_if_unchecked
from specdec.publish.gguf_file import QUANTIZATIONS, write_gguf
from specdec.publish.launch import TARGET_GGUF, TRTLLM_OPTIONS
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
    if key != "gguf" and (quantization or target_gguf):
        raise SpecdecError("--quantization and --target-gguf are for llama.cpp. Leave them out, or use --format gguf.")
    found, path = ExportSource.find(head, target, allow_pickle), Path(out).expanduser().resolve()
    if format == NATIVE and found.config.specdec.native is None:
        raise SpecdecError(
            f"{head} was not trained from a target's own MTP weights, so it has no place in a checkpoint. "
            "Export it with --format vllm."
        )
    if key == "gguf":
        return _export_gguf(found, path, draft_tokens, quantization or "f16", target_gguf)
    return _export_folder(found, path, draft_tokens, engine.able(found.config, found.info, draft_tokens))


def _export_folder(found: ExportSource, out: Path, draft_tokens: int | None, engine: Engine) -> str:
    origin = found.config.specdec
    plan, route = found.deployment(str(out), draft_tokens), engine.route(found.config, found.info, draft_tokens)
    command = shlex.join(route.command(plan))
    with new_folder(out) as folder:
        if origin.native:
            write_back(found.info, origin.native, found.source.read(), folder)
        else:
            head, dtype = found.load()
            engine.route(head.config, found.info)  # Only its weights show that a head has its own embedding.
            save_head(head, folder, found.serving_dtype if engine.keeps_saved_dtype else dtype)
        if route.options:
            options = yaml.safe_dump({"speculative_config": route.options(plan)}, sort_keys=False)
            (folder / TRTLLM_OPTIONS).write_text(options, encoding="utf-8")
    if found.info.adapter:
        place = f"the checkpoint in {out}" if origin.native else f"the target, and put it in place of {MERGED_TARGET}"
        log.warning("The head was trained with the adapter %s. Merge that into %s.", found.info.adapter.name, place)
    needed = engine.needed(found.config, found.info, draft_tokens)
    if needed and engine.releases[-1] not in engine.running(found.config, found.info, draft_tokens):
        log.warning("This head needs %s. Its newest release, %s, does not run it.", needed, engine.releases[-1])
    log.info("Wrote %s. Serve it in %s with:", out, needed or engine.title)
    return command


def _export_gguf(
    found: ExportSource, out: Path, draft_tokens: int | None, quantization: str, target_gguf: str | None
) -> str:
    route = ENGINES["gguf"].route(found.config, found.info)
    if out.suffix != ".gguf":
        require_vacant(out)
        out /= f"head-{quantization}.gguf"
    if out.exists():
        raise SpecdecError(f"{out} already exists. Name a new file.")
    plan = found.deployment(str(out), draft_tokens)._replace(target=target_gguf or TARGET_GGUF)
    write_gguf(found.load()[0], out, quantization)
    if target_gguf is None:
        log.info("%s stands for a GGUF file of %s.", TARGET_GGUF, found.config.specdec.describe_target())
    log.info("Wrote %s. Serve it in llama.cpp with:", out)
    return shlex.join(route.command(plan))
