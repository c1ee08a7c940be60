"""`python -m specdec.train RECIPE`, which is what `accelerate launch -m specdec.train` runs in each process."""

from specdec.cli import run

if __name__ == "__main__":
    run("train")
