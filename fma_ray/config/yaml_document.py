"""Parses YAML into plain data, and remembers the line of each key for error messages.

It walks PyYAML's node tree rather than call `safe_load`, which loses line numbers, accepts repeated
keys, and guesses the types of scalars.
"""

import codecs
import re
from typing import Self

import yaml

# The keys and list indices that lead to a value, such as ("models", "qwen", "aliases", 0).
KeyPath = tuple[str | int, ...]

# Values are counted with YAML's aliases expanded, because a few aliases can stand for billions.
_MAX_VALUES = 500_000
_MAX_DEPTH = 20
_COMMENT_LINE = r"(?m)(?:^|\s)#.*\n"


class DocumentError(Exception):
    """The text is not usable YAML. `line` counts from 1."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class Unquoted(str):
    """A scalar of a preset that was written without quotes, and so may be a number or a boolean."""


class Document:
    """A parsed YAML file. Its `data` has only dicts, lists, strings and None.

    Scalars stay as text, and the schema gives them their types. YAML's own guesses would turn the
    model `3.10` into 3.1, and the value `no` into False.
    """

    def __init__(self, text: str, root: yaml.Node | None) -> None:
        self._text = text
        self._lines: dict[KeyPath, int] = {}
        self._value_count = 0
        self.data = None if root is None else self._convert(root, (), depth=0)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, or raise DocumentError."""
        text = re.sub(r"\r\n?", "\n", text)
        _refuse_no_break_spaces(text)
        return cls(text, _compose(text))

    def line_of(self, path: KeyPath) -> int:
        """Return the line of a key or, if the file lacks it, of its nearest parent."""
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _convert(self, node: yaml.Node, path: KeyPath, depth: int) -> object:
        self._value_count += 1
        if self._value_count > _MAX_VALUES or depth > _MAX_DEPTH:
            raise DocumentError(_line_of_node(node), "too large once its aliases are expanded")
        in_preset = "presets" in path[2:-1]
        is_args = len(path) > 2 and path[-1] == "args" and not in_preset
        is_item_of_args = len(path) > 3 and path[-2] == "args" and not in_preset
        if is_args and isinstance(node, yaml.ScalarNode):
            node = self._keep_breaks_after_comments(node)
        if is_item_of_args and isinstance(node, yaml.CollectionNode):
            return self._source_text(node)  # It is a flag's JSON value, which must stay text.
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            return self._convert_sequence(node, path, depth)
        if node.tag.endswith(":null"):
            return None
        assert isinstance(node, yaml.ScalarNode)
        return Unquoted(node.value) if in_preset and node.style is None else node.value

    def _convert_sequence(self, node: yaml.SequenceNode, path: KeyPath, depth: int) -> list[object]:
        items = []
        for index, item in enumerate(node.value):
            self._lines[*path, index] = _line_of_node(item)
            items.append(self._convert(item, (*path, index), depth + 1))
        return items

    def _convert_mapping(
        self, node: yaml.MappingNode, path: KeyPath, depth: int
    ) -> dict[str, object]:
        merged: dict[str, object] = {}
        own: dict[str, object] = {}
        key_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            line = _line_of_node(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise DocumentError(line, "a key should be plain text")
            key = key_node.value
            if key in key_lines:
                message = f"{dotted((*path, key))}: repeats the key on line {key_lines[key]}"
                raise DocumentError(line, message)
            key_lines[key] = line
            if key_node.tag.endswith(":merge"):
                merged = self._convert_merge(value_node, path, depth, line) | merged
            else:
                self._lines[*path, key] = line
                own[key] = self._convert(value_node, (*path, key), depth + 1)
        return merged | own

    def _convert_merge(
        self, node: yaml.Node, path: KeyPath, depth: int, line: int
    ) -> dict[str, object]:
        """Return the keys that a `<<` brings in. Of several mappings, the first wins."""
        merged: dict[str, object] = {}
        for source in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            mapping = self._convert(source, (*path, "<<"), depth + 1)
            if not isinstance(mapping, dict):
                raise DocumentError(line, "<< should name a mapping")
            merged = mapping | merged
        return merged

    def _source_text(self, node: yaml.Node) -> str:
        """Return a node as it was written."""
        last = node
        # A block mapping's own end lies after any comments that follow it.
        if isinstance(node, yaml.MappingNode) and not node.flow_style:
            _, last = node.value[-1]
        return self._text[node.start_mark.index : last.end_mark.index]

    def _keep_breaks_after_comments(self, node: yaml.ScalarNode) -> yaml.Node:
        """Parse a folded `args` again, so that each `#` comment in it still ends with its line.

        YAML folds the lines into one, which would make the flags below a part of the comment.
        """
        if node.style == ">":
            pattern = _COMMENT_LINE
        elif node.style in ("'", '"') and "\n" not in node.value:
            # A program may wrap a quoted line anywhere, so only a break before a flag is kept.
            pattern = _COMMENT_LINE + r"(?=\s*-)"
        else:
            return node
        # YAML folds a doubled line break into a single one.
        with_doubled_breaks = re.sub(pattern, "\\g<0>\n", self._source_text(node))
        return yaml.compose(with_doubled_breaks, yaml.SafeLoader) or node


def decode(data: bytes) -> str:
    """Return a YAML file's text, or raise DocumentError."""
    # YAML's specification allows UTF-16, which a byte order mark announces.
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(line, "not UTF-8 text; save the file as UTF-8") from None


def dotted(path: KeyPath) -> str:
    """Format a path for a message, as in `models.qwen.aliases[0]`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]


def _line_of_node(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def _refuse_no_break_spaces(text: str) -> None:
    # Text from a web page may have one. It looks like a space, but would become part of a key or
    # of a flag. In a comment it does no harm.
    if match := re.search(r"^[^#\n]*?\xa0", text, re.MULTILINE):
        message = "holds a no-break space; type a plain space in its place"
        raise DocumentError(_line_at(text, match.start()), message)


def _compose(text: str) -> yaml.Node | None:
    """Return the root of the node tree, or None for an empty file."""
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        problem = ", ".join(filter(None, (error.context, error.problem)))
        message = f"not valid YAML: {problem}"
        if advice := _syntax_advice(problem, text_before=text[: mark.index] if mark else ""):
            message += f" ({advice})"
        raise DocumentError(mark.line + 1 if mark else 1, message) from None
    except yaml.reader.ReaderError as error:
        message = "not valid YAML: it holds a control character"
        raise DocumentError(_line_at(text, error.position), message) from None
    except RecursionError:
        raise DocumentError(1, "nested too deeply") from None
    return root


def _syntax_advice(problem: str, text_before: str) -> str:
    """Return advice for the usual causes of a syntax error, or an empty string."""
    if "\\t" in problem:
        return "indent with spaces, not tabs"
    if text_before.endswith("$"):
        return "inside {...} or [...], put quotes around a value that has ${NAME}"
    keys_before = re.findall(r"(?:^\s*|[{,]\s*)([a-z_]+):\s", text_before[-2000:], re.MULTILINE)
    if keys_before[-1:] == ["args"]:
        return "write `args: |` and the flags on the lines below, where JSON and comments are safe"
    return ""
