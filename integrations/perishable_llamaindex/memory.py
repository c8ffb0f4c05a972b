"""Stores evidence beside the answers in a chat memory, and keeps rejected answers out of it."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, MessageRole
from llama_index.core.memory import BaseMemory
from pydantic import Field

from perishable.evidence.record import METADATA_KEY
from perishable_llamaindex.recorder import get_recorder


def get_evidence(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    """Return the packed hits that are stored in `messages`."""
    return [packed for message in messages if (packed := message.additional_kwargs.get(METADATA_KEY))]


def remove_evidence(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Return `messages` without packed hits, since some providers reject unknown `additional_kwargs`."""
    return [
        _set_evidence(item, None) if METADATA_KEY in item.additional_kwargs else item for item in messages
    ]


class StagedMemory(BaseMemory):
    """A proxy that reads from `memory`, but holds new messages in `staged` until they are checked."""

    memory: BaseMemory
    staged: list[ChatMessage] = Field(default_factory=list)

    @classmethod
    def from_defaults(cls, **kwargs: Any) -> StagedMemory:
        return cls(**kwargs)

    def build_messages(self, evidence: dict[str, Any] | None, answer: str | None = None) -> list[ChatMessage]:
        """Return the messages to save, with `answer` in place of the model's and `evidence` on the last."""
        messages = list(self.staged)
        if answer is not None:
            messages = [message for message in messages if message.role == MessageRole.USER]
            messages.append(ChatMessage(role=MessageRole.ASSISTANT, content=answer))
        if evidence and messages:
            messages[-1] = _set_evidence(messages[-1], evidence)
        return messages

    def get(self, input: str | None = None, **kwargs: Any) -> list[ChatMessage]:
        return self._record_history(self.memory.get(input=input, **kwargs))

    async def aget(self, input: str | None = None, **kwargs: Any) -> list[ChatMessage]:
        return self._record_history(await self.memory.aget(input=input, **kwargs))

    def get_all(self) -> list[ChatMessage]:
        return self._record_history(self.memory.get_all())

    def put(self, message: ChatMessage) -> None:
        self.staged.append(message)

    async def aput(self, message: ChatMessage) -> None:
        self.put(message)

    def set(self, messages: list[ChatMessage]) -> None:
        self.memory.set(messages)

    async def aset(self, messages: list[ChatMessage]) -> None:
        await self.memory.aset(messages)

    def reset(self) -> None:
        self.memory.reset()

    def _record_history(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        if recorder := get_recorder():
            for packed in get_evidence(messages):
                recorder.trace.record_packed(packed, from_previous_turn=True)
        return [*remove_evidence(messages), *self.staged]


def _set_evidence(message: ChatMessage, evidence: dict[str, Any] | None) -> ChatMessage:
    kwargs = {key: value for key, value in message.additional_kwargs.items() if key != METADATA_KEY}
    return message.model_copy(
        update={"additional_kwargs": kwargs | {METADATA_KEY: evidence} if evidence else kwargs}
    )
