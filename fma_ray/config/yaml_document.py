"""YAML as plain data, with the line that each key stands on."""

import re
from dataclasses import dataclass, field

import yaml

KeyPath = tuple[str | int, ...]

_MAX_VALUES = 500_000  # Counted with aliases expanded, since a few can stand for billions.
_MAX_DEPTH = 20
_COMMENT_LINE = r"(?m)(?:^|\s)#.*\n"


class DocumentError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


@dataclass
class Document:
    """Scalars stay as they were typed, and the schema gives them types.

    YAML's own guesses would turn the model `3.10` into 3.1, and the value `no` into False.
    """

    data: object = None
    _lines: dict[KeyPath, int] = field(default_factory=dict)
    _values: int = 0
    _text: str = ""

    @classmethod
    def parse(cls, text: str) -> "Document":
        text = re.sub(r"\r\n?", "\n", text)
        # Pasted from a web page, it looks like a space but would become part of a key or a flag.
        if pasted := re.search(r"^[^#\n]*?\xa0", text, re.M):
            line = text.count("\n", 0, pasted.start()) + 1
            raise DocumentError(line, "holds a no-break space; type a plain space in its place")
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = ", ".join(filter(None, (error.context, error.problem)))
            before = text[: error.problem_mark.index if error.problem_mark else 0]
            hint = " (indent with spaces, not tabs)" if "\\t" in problem else _hint(before)
            raise DocumentError(line, f"not valid YAML: {problem}{hint}") from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise DocumentError(line, "not valid YAML: it holds a control character") from None
        except RecursionError:
            raise DocumentError(1, "nested too deeply") from None
        document = cls(_text=text)
        document.data = root and document._convert(root, (), 0)
        return document

    def line_of(self, path: KeyPath) -> int:
        """The line of the key, or of the nearest one above it that is in the file."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int) -> object:
        self._values += 1
        if self._values > _MAX_VALUES or depth > _MAX_DEPTH:
            raise DocumentError(node.start_mark.line + 1, "too large once its aliases are expanded")
        if len(path) > 2 and path[-1] == "args" and isinstance(node, yaml.ScalarNode):
            node = self._with_comments_ended(node)
        if len(path) > 3 and path[-2] == "args" and isinstance(node, yaml.CollectionNode):
            return self._source(node)  # JSON, in a list of flags.
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[*path, index] = item.start_mark.line + 1
            return [self._convert(item, (*path, i), depth + 1) for i, item in enumerate(node.value)]
        return None if node.tag.endswith(":null") else node.value

    def _source(self, node: yaml.Node) -> str:
        last = node
        if isinstance(node, yaml.MappingNode) and not node.flow_style:  # It takes in comments.
            last = node.value[-1][1]
        return self._text[node.start_mark.index : last.end_mark.index]

    def _with_comments_ended(self, node: yaml.ScalarNode) -> yaml.Node:
        """Keep the line break after a comment. Folded away, it would hide the flags below."""
        if node.style == ">":
            pattern = _COMMENT_LINE
        elif node.style in ("'", '"') and "\n" not in node.value:
            pattern = _COMMENT_LINE + r"(?=\s*-)"  # A program may wrap a quoted line anywhere.
        else:
            return node
        ended = re.sub(pattern, "\\g<0>\n", self._source(node))
        return yaml.compose(ended, yaml.SafeLoader) or node

    def _mapping(self, node: yaml.MappingNode, path: KeyPath, depth: int) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        seen: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise DocumentError(line, "a key should be plain text")
            if key.value in seen:
                name = dotted((*path, key.value))
                raise DocumentError(line, f"{name}: repeats the key on line {seen[key.value]}")
            seen[key.value] = line
            if not key.tag.endswith(":merge"):
                self._lines[*path, key.value] = line
                own[key.value] = self._convert(value, (*path, key.value), depth + 1)
                continue
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                fields = self._convert(source, (*path, "<<"), depth + 1)
                if not isinstance(fields, dict):
                    raise DocumentError(line, "<< should name a mapping")
                merged = fields | merged
        return merged | own


def _hint(before: str) -> str:
    """Return advice for a fault in the YAML that comes right after `before`."""
    if before.endswith("$"):
        return " (inside {...} or [...], put quotes around a value that has ${NAME})"
    keys = re.findall(r"(?:^\s*|[{,]\s*)([a-z_]+):\s", before[-2000:], re.M)
    if keys[-1:] == ["args"]:
        return (
            " (write `args: |` and the flags on the lines below, where JSON and comments are safe)"
        )
    return ""


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]
