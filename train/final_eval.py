"""The end of a run: measure the head, write the report, and publish."""

import logging

from specdec.drafters.load import DrafterSource
from specdec.engine.requests import Settings
from specdec.evaluation.run import Evaluation
from specdec.evaluation.sweep import Sweep
from specdec.heads.config import HeadConfig
from specdec.heads.io import find_head
from specdec.ops.sampling import Sampling
from specdec.prompts.chat import Chat
from specdec.publish.push import push_head, require_write_access
from specdec.report.model import Report
from specdec.target.info import TargetInfo
from specdec.target.model import Target
from specdec.train.distributed import Distributed
from specdec.train.fit.checkpoint import Progress
from specdec.train.recipe import Recipe

log = logging.getLogger(__name__)


class FinalEvaluation:
    """The constructor reads the evaluation's prompts, so that a mistake in them surfaces at the start of the run."""

    def __init__(self, recipe: Recipe, info: TargetInfo, chat: Chat) -> None:
        self.recipe, keys = recipe, recipe.eval
        self.evaluation = Evaluation(
            info,
            chat,
            keys.prompts,
            Settings(keys.max_new_tokens, sampling=Sampling(keys.temperature)),
            keys.limit,
            keys.repeats,
            sweep=Sweep(keys.batch_size, keys.draft_tokens),
            reading=recipe.reading,
            engines=recipe.head.engines,
            samples=keys.samples,
        )

    def require_hub_access(self, config: HeadConfig) -> None:
        if self.recipe.hub.repo:
            require_write_access(self.recipe.hub.repo, self.recipe.hub.private, config)

    def run(self, target: Target, progress: Progress, dist: Distributed) -> Report | None:
        output, hub = self.recipe.output, self.recipe.hub
        dist.barrier()
        # The head is read back from disk, so that the figures are those of the files.
        report = self.evaluation.run(target, [DrafterSource.of_head(find_head(output / "head"))], dist)
        if not dist.is_main:
            return None
        report.training = {
            "steps": progress.step,
            "tokens": progress.tokens,
            "resumed_from_step": progress.resumed_from_step,
            "answers": progress.answers,
            "answer_tokens": progress.answer_tokens,
            "minutes": progress.seconds / 60,
            "validation": progress.best,
        }
        report.save(output / "report.json")
        report.save_page(output / "report.html", output / "metrics.jsonl")
        log.info("The head is in %s, with report.html and report.json beside it.", output / "head")
        if hub.repo:
            log.info("Published as %s.", push_head(output / "head", **hub.model_dump()))
        return report
