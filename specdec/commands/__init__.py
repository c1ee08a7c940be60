"""The commands of the command line, one module each.

A command's module has `add_arguments` and `run`, and its docstring is the summary in `--help`.
Heavy imports sit inside functions, so that `--help` is instant and a command loads only what it
needs.
"""

COMMANDS = (
    "train",
    "generate",
    "eval",
    "compare",
    "prompts",
    "check",
    "export",
    "push",
    "serve",
    "refresh",
)
