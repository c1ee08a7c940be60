"""At the start of a run: notice damaged files, and delete those that the run can write again."""

import logging
from collections.abc import Sequence

from specdec.errors import SpecdecError
from specdec.support.tensor_files import is_intact
from specdec.train.data.corpus import Corpus

log = logging.getLogger(__name__)


def repair_samples(own: Corpus | None, reused: Sequence[Corpus], answering: bool, dry: bool = False) -> None:
    """Damaged answers are written again if this run is `answering`. Another run's files are never touched."""
    for corpus in [own] if own else reused:
        for shard in corpus.wanted():
            if shard.path.exists() and not is_intact(shard.path):
                if not (own and answering):
                    raise SpecdecError(
                        f"{shard.path} is damaged. Run --stage sample of the run in {corpus.folder.parent}, which "
                        "writes it again."
                    )
                log.warning("%s is damaged, so its answers are written again.", shard.path)
                if not dry:
                    shard.path.unlink()
            if not shard.path.exists() and not is_intact(shard.prompts_path):
                raise SpecdecError(
                    f"{shard.prompts_path} is missing or damaged. Restore it from a copy, or start a new run with "
                    "another --output."
                )
