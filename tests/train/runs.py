"""Run a tiny recipe, and read what it left."""

import json

from safetensors.torch import load_file

import specdec


def dotted(keys):
    return {key.replace("__", "."): value for key, value in keys.items()}


def run(recipe, output="run", stage=None, **keys):
    specdec.run_recipe(recipe, dotted(keys) | {"output": recipe.parent / output}, stage)
    return recipe.parent / output


def command(recipe, **keys):
    return ["train", recipe, *(f"--{key}={value}" for key, value in dotted(keys).items())]


def weights(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "head" / "model.safetensors").items()}


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def report(folder):
    return json.loads((folder / "report.json").read_text())


def shard_bytes(folder):
    return [path.read_bytes() for path in sorted(folder.glob("samples/0*"))]


def count_calls(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args, **keys: (calls.append(args), original(*args, **keys))[1])
    return calls
