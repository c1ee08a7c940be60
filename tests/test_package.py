import ast
import os
import shutil
import subprocess
import sys

import pytest

from tests.tiny import ROOT

# A module imports only from its own package, and from the rows above it.
LAYERS = [
    "errors limits",
    "sampling_params",
    "support",
    "ops",
    "target",
    "heads",
    "drafters",
    "engine",
    "prompts",
    "report",
    "api",
    "serving_engines",
    "clients publish server",
    "evaluation",
    "train.recipe train.distributed train.guards",
    "train.resolve train.shared_folder",
    "train.recipe_io train.data",
    "train.objectives train.start",
    "train.fit",
    "train.final_eval train.run_folder",
    "train.checks",
    "train.pipeline train.convert",
    "train.run_estimate",
    "train.auto",
    "train.refresh train.worker train.target_folder",
    "train.api",
    "train.callback",
    "commands",
    "cli",
    "__main__ train.__main__",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            # The code that is copied beside a head runs outside the package.
            assert not node.level or path.parent.name == "custom_generate", f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    rank = {name: index for index, names in enumerate(LAYERS) for name in names.split()}

    def owner(parts):
        return ".".join(parts[: 2 if parts[0] == "train" else 1])

    modules = {
        path: owner(path.relative_to(base).with_suffix("").parts)
        for base, folder in ((ROOT / "specdec", ROOT / "specdec"), (ROOT, ROOT / "train"))
        for path in folder.rglob("*.py")
        if path != folder / "__init__.py"
    }
    upward = [
        f"{path.name} imports {name}"
        for path, own in modules.items()
        for name in imports_of(path)
        if name.partition(".")[0] == "specdec" and name != "specdec.__version__"
        if name == "specdec" or ((other := owner(name.split(".")[1:])) != own and rank[other] >= rank[own])
    ]
    assert len(modules) > 50
    assert not upward


@pytest.mark.slow
def test_the_installed_package_trains_outside_the_checkout(tmp_path, target_folder):
    source, site = tmp_path / "source", tmp_path / "site"
    reference = "checkpoints/smollm2-135m-eagle3"
    for folder in ("specdec", "train", "recipes", reference):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    (source / "checkpoints" / "mine" / "head").mkdir(parents=True)
    (source / "checkpoints" / "mine" / "head" / "config.json").write_text("{}")
    install = ["install", "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    shipped = {path.relative_to(site / "specdec") for path in (site / "specdec").rglob("*") if path.is_file()}
    folders = {"": "specdec", "train/": "train", "recipes/": "recipes", "reference_head/": reference}
    files = {
        prefix + str(p.relative_to(source / name))
        for prefix, name in folders.items()
        for p in (source / name).rglob("*")
        if p.is_file()
    }
    assert set(map(str, shipped)) == files
    shutil.rmtree(source)
    keys = "--data.limit 4 --data.max_new_tokens 4 --train.max_steps 1 --eval.limit 1 --eval.max_new_tokens 3"
    command = [sys.executable, site / "bin" / "specdec", "train", "quickstart", "--target.model", target_folder()]
    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(
        [*command, *keys.split()], cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert "accept length" in finished.stdout, finished.stderr
    assert (tmp_path / "checkpoints" / "quickstart" / "head" / "model.safetensors").is_file()
