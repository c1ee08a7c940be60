"""One module for each serving engine (vLLM, SGLang, ...), and the registry that lists them.

To add an engine, subclass `ServingEngine` in a new module and add it to `registry.ENGINES`. For
`specdec eval --server` to measure it, give it a `ServerApi` too.
"""
