"""YAML as people write it: 3e-4 is a number, 010 is ten, and a key given twice is a mistake."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from ..errors import UserError
from ..system.encodings import as_text
from ..system.small_files import MAX_TEXT_BYTES

MAX_VALUES = 100_000
MAX_DEPTH = 16

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_KEPT_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "float", "str", "seq", "map")
}
_REPLACED = {_INT, _FLOAT, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value"}


class _TooBig(Exception):
    pass


def _check_limits(depth: int, values: int, characters: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise _TooBig(f"is nested more than {MAX_DEPTH} levels deep")
    if values > MAX_VALUES:
        raise _TooBig(f"holds more than {MAX_VALUES:,} values")
    if characters > MAX_TEXT_BYTES:
        raise _TooBig(f"holds more than {MAX_TEXT_BYTES:,} characters")


class _Loader(yaml.SafeLoader):
    _depth = _values = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        """Stops at a limit, where PyYAML would first read everything, and slowly."""
        _check_limits(self._depth, self._values)
        self._depth += 1
        self._values += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        text = super().construct_scalar(node)
        if re.search("[\0\ud800-\udfff\ufffd]", text):
            raise yaml.YAMLError(f"line {node.start_mark.line + 1} is not UTF-8 text")
        return text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        first_lines: dict[str, int] = {}
        for key, _ in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in first_lines:
                raise yaml.YAMLError(
                    f"the key {name[:40]!r} is given twice, on lines {first_lines[name]} and {line}"
                )
            first_lines[name] = line
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
# Bytes, sets and dates are no setting's type, and could not be written to the journal.
_Loader.yaml_constructors = {
    tag: construct
    for tag, construct in yaml.SafeLoader.yaml_constructors.items()
    if tag is None or tag in _KEPT_TAGS
}
_DIGITS = r"\d+(_\d+)*"
for _tag, _pattern in [
    (_INT, rf"[-+]?{_DIGITS}$"),
    (_FLOAT, rf"[-+]?({_DIGITS}(\.\d*)?|\.\d+)([eE][-+]?\d+)?$"),
]:
    _Loader.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(_INT, lambda _, node: int(node.value))


def parse_yaml(content: str | bytes, origin: str) -> Any:
    """Parses one document, or raises UserError that names `origin` and the line."""
    text = content if isinstance(content, str) else as_text(content)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_expanded(root)
        return loader.construct_document(root)
    except _TooBig as error:
        raise UserError(f"{origin} {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = f"{str(error.problem)[:200]}{_likely_slip(text)}"
        raise UserError(f"{origin}{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise UserError(f"{origin}: line {number} holds {text[error.position]!a}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{origin}: {str(error)[:200]}") from None
    except (LookupError, AttributeError, TypeError):  # how PyYAML meets !!bool x and its like
        raise UserError(f"{origin}: not valid YAML: a value does not fit its !! tag") from None


def _likely_slip(text: str) -> str:
    """Gives a hint about a mistake that an editor does not show: a tab or a no-break space."""
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip(" ").startswith("\t"):
            return f". Line {number} is indented with a tab: use spaces."
        if "\xa0" in line.partition("#")[0]:
            return f". Line {number} has a no-break space: use a plain one."
    return ""


def _check_expanded(root: yaml.Node) -> None:
    """Applies the limits with aliases expanded, since a few can stand for billions of values."""
    pending = [(root, 0)]
    values, characters = 1, 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        else:
            is_mapping = isinstance(node, yaml.MappingNode)
            parts = [part for pair in node.value for part in pair] if is_mapping else node.value
            pending += [(part, depth + 1) for part in parts]
            values += len(parts)
        _check_limits(depth, values, characters)
