"""Run the `specdec` command as `python -m specdec`."""

from specdec.cli import run

if __name__ == "__main__":
    run()
