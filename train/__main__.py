"""`python -m specdec.train RECIPE`, which is what `accelerate launch -m specdec.train` runs in each process."""

import sys

from specdec.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
