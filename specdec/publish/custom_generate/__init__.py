"""The code that is copied beside a head, for transformers' `generate(custom_generate=...)`.

It runs where specdec is not installed, so it imports only torch, transformers and what they need.
Its modules import each other as `from .name import ...`, which is how transformers finds them.
"""
