"""List the public interface of the specdec that is imported. `python -m tests.contract.surface` prints it as JSON."""

import dataclasses
import inspect
import json
from pkgutil import resolve_name

import specdec
from specdec import cli
from specdec.train.recipe_io import packaged_recipes, recipe_keys

HEAD = "shape project forward readout output_layer confidence output_weights final_norm target_ids engine_keys"
MEMBERS = {
    "specdec:Model": "generate generate_batch stream",
    "specdec:Report": "save save_page",
    "specdec.heads.base:Head": f"__init__ {HEAD} to_files from_files embed logits",
    "specdec.heads.tapped:TappedHead": "__init__",
    "specdec.heads.eagle3:Eagle3Head": "__init__",
    "specdec.heads.peagle:PEagleHead": "__init__",
    "specdec.heads.mtp:MtpHead": "__init__",
    "specdec.heads.dflash:DFlashHead": "__init__",
    "specdec.heads.dspark:DSparkHead": "__init__",
    "specdec.drafters.head:HeadDrafter": "__init__ new_state read propose first deeper",
    "specdec.drafters.sequential:SequentialDrafter": "first deeper",
    "specdec.drafters.parallel:ParallelDrafter": "first deeper",
    "specdec.drafters.block:BlockDrafter": "first deeper",
    "specdec.drafters.base:Scene": "waiting unread unread_tokens",
    "specdec.attention:CachedAttention": "__init__ commit",
    "specdec.train.objectives.base:Objective": "__init__ unroll forward",
    "specdec.train.objectives.unrolled:UnrolledObjective": "deeper_inputs",
    "specdec.train.objectives.unrolled:ParallelObjective": "deeper_inputs",
    "specdec.train.objectives.block:BlockObjective": "unroll",
    "specdec.train.objectives.rows:Rows": "__init__",
}
FUNCTIONS = [
    *(f"specdec:{name}" for name in ("load", "evaluate", "run_recipe", "export_head", "push_head", "check_parity")),
    *("specdec:Reading", "specdec.drafters.growth:Level", "specdec.attention:chain_lineage"),
    *(f"{owner}.{member}" for owner, members in MEMBERS.items() for member in members.split()),
]
RECORDS = [
    *(f"specdec:{name}" for name in ("Completion", "Piece", "Report", "Result")),
    *("specdec.drafters.base:Ask", "specdec.drafters.base:Scene", "specdec.drafters.growth:Frontier"),
    *("specdec.heads.config:HeadConfig", "specdec.train.packs:Pack"),
]


def parameters(function, names=()):
    """As a signature shows them, without types. `names` maps today's parameters to those that it also takes."""
    own = inspect.signature(function).parameters.values()
    names = names if hasattr(function, "__wrapped__") or getattr(function, "__isabstractmethod__", False) else {}
    bare = [each.replace(name=dict(names).get(each.name, each.name), annotation=each.empty) for each in own]
    return str(inspect.Signature(bare))[1:-1]


def fields(record):
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record)]
    if issubclass(record, tuple):
        return [*record._fields, *(name for name, member in vars(record).items() if isinstance(member, property))]
    return list(record.model_fields)


def flags():
    (commands,) = (action.choices for action in cli._parser()._actions if action.dest == "command")
    return {
        f"specdec {name}": [flag for action in parser._actions for flag in action.option_strings or [action.dest]]
        for name, parser in commands.items()
    }


def surface():
    names = {"specdec": specdec.__all__, "recipe keys": recipe_keys(), "recipes": packaged_recipes(), **flags()}
    names |= {name: fields(resolve_name(name)) for name in RECORDS}
    return {
        "names": {owner: " ".join(own) for owner, own in names.items()},
        "parameters": {name: parameters(resolve_name(name)) for name in FUNCTIONS},
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=2))
