"""`data.samples`: train on the answers and the split of other runs."""

from specdec.errors import SpecdecError
from specdec.prompts.chat import Chat
from specdec.target.info import TargetInfo
from specdec.train.data.corpus import Corpus
from specdec.train.data.manifest import differences, knowing_target, served_as
from specdec.train.recipe import Recipe


def open_reused(recipe: Recipe) -> list[Corpus]:
    corpora = []
    for run in recipe.data.samples or ():
        corpus = Corpus(run.parent if run.name == "samples" and not (run / "samples").exists() else run)
        if not corpus.begun:
            raise SpecdecError(f"data.samples names {run}, which holds no answers. Give the `output` of another run.")
        if corpus.unanswered():
            raise SpecdecError(f"data.samples names {run}, which has answers left to write. Let it finish them first.")
        corpora.append(corpus)
    if corpora and Corpus(recipe.output).begun:
        raise SpecdecError(f"{recipe.output} has answers of its own. Remove data.samples, or use another --output.")
    return corpora


def adopt(recipe: Recipe, corpora: list[Corpus]) -> Recipe:
    """The labels follow the answers' temperature, the packs their length, and the head their chat options."""
    if not corpora:
        return recipe
    made_with = corpora[0].fields["settings"]
    options = recipe.data.chat_options or made_with["data.chat_options"]
    longest = max(corpus.fields["settings"]["data.max_new_tokens"] for corpus in corpora)
    changes = {"chat_options": options, "max_new_tokens": longest, "as_served": made_with.get("data.as_served", False)}
    changes["temperature"] = None if made_with["data.temperature"] == "as served" else made_with["data.temperature"]
    changes["default_temperature"] = made_with.get("data.default_temperature", recipe.data.default_temperature)
    data = recipe.data.model_copy(update=changes)
    return recipe.model_copy(update={"data": data})


def require_same_target(corpora: list[Corpus], info: TargetInfo, chat: Chat) -> None:
    for corpus in corpora:
        if details := differences(knowing_target(corpus.fields["settings"], info), served_as(info, chat)):
            raise SpecdecError(
                f"The answers in {corpus.folder} were made with other settings: {details}. "
                "Restore them, or remove data.samples so that this target writes its own."
            )
