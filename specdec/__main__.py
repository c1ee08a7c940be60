"""`python -m specdec`, the same as the `specdec` command."""

from specdec.cli import run

if __name__ == "__main__":
    run()
