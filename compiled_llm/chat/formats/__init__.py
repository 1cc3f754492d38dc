"""The ways in which models write tool calls, and the choice of one from a chat template."""

import re

from compiled_llm.chat.formats.base import Format
from compiled_llm.chat.formats.deepseek import DeepSeekV3, DeepSeekV31
from compiled_llm.chat.formats.gemma import Gemma
from compiled_llm.chat.formats.glm import Glm
from compiled_llm.chat.formats.harmony import Harmony
from compiled_llm.chat.formats.hermes import Hermes
from compiled_llm.chat.formats.llama import Llama
from compiled_llm.chat.formats.mistral import Mistral
from compiled_llm.chat.formats.qwen_xml import QwenXml
from compiled_llm.requests.thoughts import TAGS_OF_PARSER, ThoughtTags

# The first whose sign a template has is taken. Several have the tags of Hermes too.
FORMATS: tuple[type[Format], ...] = (
    Harmony,
    Gemma,
    DeepSeekV3,
    DeepSeekV31,
    Mistral,
    Glm,
    QwenXml,
    Llama,
    Hermes,
)


def recognise(source: str) -> type[Format] | None:
    return next((kind for kind in FORMATS if re.search(kind.sign, source)), None)


def choose_format(source: str, tool_parser: str | None = None, reasoning_parser: str | None = None) -> Format:
    """Names win over the template's source. Hermes is taken where neither says anything."""
    tool_parser = "openai" if reasoning_parser == "openai_gptoss" else tool_parser
    named = (kind for kind in FORMATS if tool_parser in kind.names)
    kind = next(named, None) or recognise(source) or Hermes
    return kind(source, TAGS_OF_PARSER.get(reasoning_parser) if reasoning_parser else _thought_tags(source))


def _thought_tags(source: str) -> ThoughtTags | None:
    return next((tags for tags in TAGS_OF_PARSER.values() if any(tag in source for tag in tags)), None)
