"""The requests of OpenAI's API, as far as Graft reads them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from adapters.answering.assistant import ServedModel
from adapters.tasks.parsing.chats import read_functions, read_request
from adapters.tools import Function
from gpt.chat.messages import Message
from gpt.errors import GraftError
from gpt.generate.sampling import Sampling
from gpt.storage.files import digest

MAX_MESSAGES, MAX_TOOLS = 4096, 128


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    """A setting that is left out takes the task's default."""

    model: str = "auto"
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    user: str | int | None = None
    cache_salt: str | None = None
    # Other unknown fields are ignored. These would change the reply, so they are refused.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: dict[str, float] | None = Field(default=None, max_length=0)

    @property
    def caller(self) -> str:
        """Callers that differ in this share no cached prefixes."""
        return digest(["api", self.user, self.cache_salt])

    def sampling(self, served: ServedModel) -> Sampling:
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        settings = self.model_dump(include=set(vars(served.sampling)) - {"stop"})
        return served.sampling_with(max_new_tokens=most, stop=self.stop or None, **settings)


class CompletionBody(Body):
    prompt: str | tuple[str]
    echo: Literal[False] | None = None
    suffix: Literal[""] | None = None

    def conversation(self) -> list[Message]:
        return [Message("user", self.prompt if isinstance(self.prompt, str) else self.prompt[0])]

    def functions(self) -> list[Function]:
        return []


class Named(BaseModel):
    name: str


class ForcedTool(BaseModel):
    function: Named


class Signature(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None


class OfferedTool(BaseModel):
    function: Signature


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[OfferedTool] | None = Field(default=None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ForcedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None

    def conversation(self) -> list[Message]:
        try:
            return read_request(self.messages)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            raise GraftError("messages: each needs a role, and text or calls with JSON") from None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    def functions(self) -> list[Function]:
        """Those that `tool_choice` allows."""
        offered = read_functions([tool.model_dump() for tool in self.tools or ()])
        if isinstance(self.tool_choice, ForcedTool):
            offered = [one for one in offered if one.name == self.tool_choice.function.name]
        if self.must_call and not offered:
            raise GraftError("tool_choice asks for a tool that is not among the tools")
        return [] if self.tool_choice == "none" else offered
