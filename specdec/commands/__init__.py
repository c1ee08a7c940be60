"""One module for each command, with `add_arguments` and `run`. Its docstring is the command's summary.

Heavy imports sit inside `run`, so that `--help` answers at once and a command loads only what it needs.
"""

COMMANDS = ("train", "generate", "eval", "compare", "prompts", "check", "export", "push", "serve", "refresh")
