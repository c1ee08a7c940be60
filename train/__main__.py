"""The entry point of `python -m specdec.train RECIPE`, which `accelerate launch` runs."""

from specdec.cli import run

if __name__ == "__main__":
    run("train")
