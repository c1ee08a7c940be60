"""Whether a chat template takes a message's content as a list of parts, judged as vLLM judges it."""

import re
from collections.abc import Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateError, nodes


@lru_cache(maxsize=16)
def takes_parts(template: str) -> bool:
    """It does if it loops over a message's content: directly, in a macro, or in a variable named `content`."""
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_without_generation_tags(template))
    except TemplateError:
        return False
    loops, lists = list(tree.find_all(nodes.For)), _names_of_messages(tree)
    contents = {f"{_name(loop.target)}.content" for loop in loops if _source(loop.iter) in lists}
    if any(_source(loop.iter) in contents for loop in loops):
        return True
    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        given = {name for name, value in _arguments(tree, macro) if _source(value) in contents}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _name(loop.iter) in given:
                return True
    return any(_name(loop.iter) == "content" for loop in loops if id(loop) not in in_macros)


def _without_generation_tags(template: str) -> str:
    """transformers adds this tag to Jinja. A `with` block has the same shape."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)


def _names_of_messages(tree: nodes.Template) -> set[str]:
    """`messages`, and every variable or namespace field that is set from it or from a slice of it."""
    sources = []
    for assignment in tree.find_all(nodes.Assign):
        target, value = _name(assignment.target), assignment.node
        sources.append((target, _source(value)))
        if isinstance(value, nodes.Call) and _name(value.node) == "namespace":
            sources += [(f"{target}.{field.key}", _source(field.value)) for field in value.kwargs]
    names = {"messages"}
    while more := {target for target, source in sources if target and source in names} - names:
        names |= more
    return names


def _arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    """Each parameter of a macro, with each value that some call gives it."""
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _source(node: nodes.Node | None) -> str:
    """The name of what an expression filters, tests or slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return _name(node)


def _name(node: nodes.Node | None) -> str:
    """A variable's dotted name. Any other expression has none."""
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, nodes.Getattr):
        return f"{_name(node.node)}.{node.attr}"
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const) and node.arg.value == "content":
        return f"{_name(node.node)}.content"
    return ""
