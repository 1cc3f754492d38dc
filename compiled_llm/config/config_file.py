"""Reads a YAML config file, and keeps the line of each key for messages."""

import os
import re
from typing import Any

import yaml

from compilation.errors import ConfigError
from compilation.option_types import Text
from compiled_llm.config.settings import FileKey
from compiled_llm.requests.text_files import read_text

_NUMBER_OR_BOOLEAN = re.compile(r"-?\d+(\.\d+)?(e[-+]?\d+)?|true|false", re.IGNORECASE)
# Text pasted from a web page has these where YAML needs a space.
_NO_BREAK_SPACE = re.compile(r"^[ ]*([\w.-]+:|-)?\xa0", re.MULTILINE)


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Scalars stay text, so that each option's type reads them: YAML's own rules make 010 eight."""
    text = read_text(path)
    if match := _NO_BREAK_SPACE.search(text):
        line = text.count("\n", 0, match.end()) + 1
        raise ConfigError(f"{path}:{line}: a no-break space where YAML needs a plain one")
    try:
        documents = [_value(node, str(path)) for node in yaml.compose_all(text, yaml.SafeLoader)]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = "a tab where YAML needs spaces" if "'\\t'" in str(error.problem) else error.problem
        raise ConfigError(f"{path}:{line}: not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: not valid YAML: {error.reason}") from None
    except RecursionError:
        raise ConfigError(f"{path}: an alias refers to itself, or the nesting is too deep") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ConfigError(f"{path}: holds {len(documents)} YAML documents; remove the --- between them")
    if documents and not isinstance(documents[0], dict):
        lines = enumerate(text.split("\n"), start=1)
        line = next(number for number, content in lines if content.strip()[:1] not in ("", "#"))
        raise ConfigError(f"{path}:{line}: expected lines of the form `option: value`")
    return documents[0] if documents else {}


def _value(node: yaml.Node, path: str) -> Any:
    where = f"{path}:{node.start_mark.line + 1}"
    if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
        raise ConfigError(f"{where}: the YAML tag {node.tag} is not supported")
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, path)
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, path) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if node.style is not None and not _NUMBER_OR_BOOLEAN.fullmatch(node.value):
        return node.value
    return None if node.tag.endswith(":null") else Text(node.value.strip())


def _mapping(node: yaml.MappingNode, path: str) -> dict[str, Any]:
    inherited: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        where = f"{path}:{key_node.start_mark.line + 1}"
        value = _value(value_node, path)
        if not isinstance(key_node, yaml.ScalarNode):
            raise ConfigError(f"{where}: a key must be a name")
        if key_node.value == "<<" and isinstance(value, dict):
            inherited |= value
        elif key_node.value in own:
            raise ConfigError(f"{where}: {key_node.value} is set twice")
        else:
            own[FileKey(key_node.value.strip(), where)] = value
    return inherited | own
