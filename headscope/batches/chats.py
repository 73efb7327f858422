"""Chats, as lists of messages, through the tokenizer's own template."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headscope.models.tokens import Vocabulary

_MARK = re.compile("\U0010fffd([0-9]+)\U0010fffd")  # a character for private use


def is_chat(value: Any) -> bool:
    """A list of mappings that hold ids or text is a stream of batches, even if they also have a role."""
    if not (isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)):
        return False
    return "role" in value[0] and not {"input_ids", "text", "messages"} & value[0].keys()


def check_chat(messages: Sequence[Any], where: str) -> None:
    for index, message in enumerate(messages):
        if type(message) is dict and type(message.get("role")) is type(message.get("content")) is str:
            continue  # the usual message, of which a file may hold millions
        fields = message if isinstance(message, Mapping) else {}
        content = fields.get("content")
        if isinstance(fields.get("role"), list | tuple):
            raise TypeError("a DataLoader turns chats on their side; pass its dataset instead")
        has_content = isinstance(content, str | list) or (content is None and fields.get("tool_calls"))
        if not (isinstance(fields.get("role"), str) and has_content):
            raise ValueError(f"{where}: message {index} needs a 'role' and a 'content' as text, not {message!r:.80}")
        for part in content if isinstance(content, list) else ():
            if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
                raise ValueError(f"{where}: message {index} holds {part!r:.60}; headscope takes chats of text only")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]
    tools: Any = None

    def ids(self, vocabulary: Vocabulary, where: str) -> list[int]:
        """The template writes the special tokens, so the tokenizer adds none."""
        check_chat(self.messages, where)
        tokenizer = vocabulary.tokenizer
        try:
            return self._apply(tokenizer, return_dict=True, tokenizer_kwargs={"verbose": False})["input_ids"]
        except Exception as error:  # a template is a program, and may raise anything
            name = vocabulary.anatomy.name
            if getattr(tokenizer, "chat_template", None) is None:
                raise ValueError(
                    f"{where} is a chat, but the tokenizer of {name} has no chat template; use a model that was "
                    "tuned for chat, pass a tokenizer= whose chat_template is set, or pass plain text"
                ) from None
            raise ValueError(f"{where}: the chat template of {name} refuses this chat ({error})") from error

    @property
    def awaits_answer(self) -> bool:
        return self.messages[-1]["role"] != "assistant"

    def pieces(self, vocabulary: Vocabulary) -> tuple[list[str], list[Mapping[str, Any]]]:
        """The template's text, cut after the content of each message that it shows; and those messages."""
        marked = [
            {**message, "content": _marked(message.get("content") or "", f"\U0010fffd{index}\U0010fffd")}
            for index, message in enumerate(self.messages)
        ]
        parts = _MARK.split(Chat(marked, self.tools)._apply(vocabulary.tokenizer, tokenize=False))
        return parts[::2], [self.messages[int(index)] for index in parts[1::2]]

    def _apply(self, tokenizer: Any, **options: Any) -> Any:
        messages = list(map(dict, self.messages))
        return tokenizer.apply_chat_template(
            messages, tools=self.tools, add_generation_prompt=self.awaits_answer, **options
        )


def _marked(content: Any, mark: str) -> Any:
    if isinstance(content, str):
        return content.rstrip() + mark
    return [*content[:-1], {**content[-1], "text": _marked(content[-1]["text"], mark)}]
