"""Detect, as vLLM does, whether a chat template takes a message's content as a list of parts."""

import re
from collections.abc import Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateError, nodes


@lru_cache(maxsize=16)
def takes_parts(template: str) -> bool:
    """Return whether a Jinja chat template expects content as a list of parts, and not a string.

    It does if it loops over a message's content: directly, in a macro, or through a variable named
    `content`. This is vLLM's "openai" content format.
    """
    environment = Environment(extensions=["jinja2.ext.loopcontrols"])
    try:
        tree = environment.parse(_replace_generation_tags(template))
    except TemplateError:
        return False
    loops = list(tree.find_all(nodes.For))
    message_lists = _message_list_names(tree)
    content_names = {
        f"{_dotted_name(loop.target)}.content"
        for loop in loops
        if _base_name(loop.iter) in message_lists
    }
    if any(_base_name(loop.iter) in content_names for loop in loops):
        return True

    macro_loop_ids = set()
    for macro in tree.find_all(nodes.Macro):
        content_parameters = {
            parameter
            for parameter, argument in _macro_arguments(tree, macro)
            if _base_name(argument) in content_names
        }
        for loop in macro.find_all(nodes.For):
            macro_loop_ids.add(id(loop))
            if _dotted_name(loop.iter) in content_parameters:
                return True
    other_loops = [loop for loop in loops if id(loop) not in macro_loop_ids]
    return any(_dotted_name(loop.iter) == "content" for loop in other_loops)


def _replace_generation_tags(template: str) -> str:
    """Rewrite transformers' `{% generation %}` blocks as `with` blocks, which Jinja can parse."""
    return re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", template)


def _message_list_names(tree: nodes.Template) -> set[str]:
    """Return `messages` and every variable or namespace field set from it or from a slice of it."""
    assignments = []
    for assignment in tree.find_all(nodes.Assign):
        target = _dotted_name(assignment.target)
        value = assignment.node
        assignments.append((target, _base_name(value)))
        if isinstance(value, nodes.Call) and _dotted_name(value.node) == "namespace":
            for field in value.kwargs:
                assignments.append((f"{target}.{field.key}", _base_name(field.value)))
    names = {"messages"}
    while True:
        aliases = {target for target, source in assignments if target and source in names}
        if aliases <= names:
            return names
        names |= aliases


def _macro_arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    """Yield (parameter name, argument) for each argument of each call of `macro` in a template."""
    for call in tree.find_all(nodes.Call):
        if _dotted_name(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)


def _base_name(node: nodes.Node | None) -> str:
    """Return the dotted name of the variable under an expression's filters, tests and slices."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return _dotted_name(node)


def _dotted_name(node: nodes.Node | None) -> str:
    """Return a Jinja variable's name, such as "message.content", or "" for other expressions."""
    if isinstance(node, nodes.Name):
        return node.name
    if isinstance(node, nodes.NSRef):
        return f"{node.name}.{node.attr}"
    if isinstance(node, nodes.Getattr):
        return f"{_dotted_name(node.node)}.{node.attr}"
    if (
        isinstance(node, nodes.Getitem)
        and isinstance(node.arg, nodes.Const)
        and node.arg.value == "content"
    ):
        return f"{_dotted_name(node.node)}.content"
    return ""
