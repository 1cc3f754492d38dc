"""The tags that models write their reasoning in."""

from typing import Literal, NamedTuple

# Where a prompt leaves the model: free to begin its thoughts, inside them, or (None) past them.
Stage = Literal["optional", "open"] | None
ReasoningParser = Literal[
    "none", "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "mistral", "gemma4", "openai_gptoss"
]


class ThoughtTags(NamedTuple):
    open: str
    close: str

    def stage_after(self, prompt: str) -> Stage:
        """Some templates open the thoughts for the model, and some close them to switch them off."""
        ending = prompt.rstrip()
        return None if ending.endswith(self.close) else "open" if ending.endswith(self.open) else "optional"


THINK = ThoughtTags("<think>", "</think>")
# By vLLM's names. gpt-oss has channels in place of tags.
TAGS_OF_PARSER = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "glm45"), THINK),
    "mistral": ThoughtTags("[THINK]", "[/THINK]"),
    "gemma4": ThoughtTags("<|channel>thought", "<channel|>"),
}
