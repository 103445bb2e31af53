"""What the three APIs for conversations have in common. Each reads its request into a Dialogue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fulmen.chat.chat_format import Prompt
from fulmen.chat.formats.base import NAME
from fulmen.chat.text_grammar import TextGrammar
from fulmen.chat.tools import Tool, ToolUse
from fulmen.llm import Completion
from fulmen.llm.output_processor import ChatParams
from fulmen.server.errors import ApiError, blaming, unexpected
from fulmen.server.fields import Fields
from fulmen.server.json_text import Json
from fulmen.server.options import FIELD_NAMES
from fulmen.server.order import Answer, Delivery, Order
from fulmen.server.served import Served
from fulmen.server.settings import MOST_MESSAGES

_LONGEST_NAME = 128
_OWN_FIELDS = ("messages", "tools", "add_generation_prompt")


@dataclass(kw_only=True)
class Dialogue:
    """Messages and tools are in the form of /v1/chat/completions."""

    messages: list[Json]
    tools: dict[str, Json] = field(default_factory=dict)
    """By name."""
    grammars: dict[str, TextGrammar] = field(default_factory=dict)
    """Those of free-form tools, by name."""
    tool_choice: str = "auto"
    allowed_tools: list[str] | None = None
    parallel_calls: bool = True
    variables: Json = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    answer: tuple[str, str] | None = None
    """The Lark that the answer must match, and the field that asked for it."""
    names: dict[str, str] = field(default_factory=dict)
    """What the request calls the engine's options, where that differs."""

    @property
    def param(self) -> str:
        return self.names.get("prompt", "messages")

    @staticmethod
    def read_tool_name(given: Fields) -> str:
        name = given.need("name", str)
        if not 0 < len(name) <= _LONGEST_NAME or not NAME.fullmatch(name):
            expected = f"1 to {_LONGEST_NAME} letters, digits and _ - . : /"
            raise unexpected(given.path("name"), name, expected)
        return name

    def add_tool(self, given: Fields, schema_key: str, function: Json | None = None) -> None:
        """Checks a tool's description. `function` overrides parts of it."""
        name = self.read_tool_name(given)
        schema = given.get(schema_key, dict)
        if schema and schema.get("type", "object") != "object":
            raise unexpected(given.path(f"{schema_key}.type"), schema["type"], '"object"')
        usual = {"name": name, "description": given.get("description", str), "parameters": schema}
        function = usual | {"strict": given.get("strict", bool)} | (function or {})
        if function["name"] in self.tools:
            raise unexpected(given.path("name"), name, "a name of its own")
        self.tools[function["name"]] = {"type": "function", "function": function}

    def read_tool_choice(self, fields: Fields) -> Fields | None:
        """OpenAI's two APIs differ only where it is an object, which is returned."""
        self.parallel_calls = fields.flag("parallel_tool_calls", default=True)
        if isinstance(fields.raw("tool_choice"), dict):
            return fields.inner("tool_choice")
        self.tool_choice = fields.one_of("tool_choice", ("none", "auto", "required"), "auto")
        return None

    def allow_tools(self, choice: Fields, tools: list[Fields]) -> None:
        self.tool_choice = choice.one_of("mode", ("auto", "required"))
        self.allowed_tools = [self._known_name(tool) for tool in tools]

    def force_tool(self, tool: Fields) -> None:
        self.tool_choice, self.allowed_tools = "required", [self._known_name(tool)]
        self.parallel_calls = False

    def set_effort(self, effort: str | None) -> None:
        if effort is not None:
            self.variables["reasoning_effort"] = effort
            self.set_thinking(effort != "none")

    def set_thinking(self, is_on: bool) -> None:
        self.variables |= {"enable_thinking": is_on, "thinking": is_on}  # DeepSeek's name.

    def read_template_options(self, fields: Fields) -> None:
        """vLLM's fields, which all three APIs take."""
        self.add_generation_prompt = fields.get("add_generation_prompt", bool)
        self.continue_final_message = fields.flag(
            "continue_final_message", default=self.continue_final_message
        )
        given = fields.get("chat_template_kwargs", dict) or {}
        for name in _OWN_FIELDS:
            if name in given:
                param = f"chat_template_kwargs.{name}"
                raise ApiError(f"{param} is not allowed; use the field {name}", param)
        self.variables |= given

    def encode(
        self, fields: Fields, served: Served, *, must_fit: bool = True
    ) -> tuple[Prompt, list[int]]:
        # A call can become a message of its own, and some templates take quadratic time.
        calls = [call for message in self.messages for call in message.get("tool_calls", ())]
        if len(calls) > MOST_MESSAGES:
            message = f"{self.param} has {len(calls)} tool calls; expected at most {MOST_MESSAGES}"
            raise ApiError(message, self.param)
        # Arguments that are not JSON get mended, which is too slow for megabytes of them.
        texts = (call["arguments"] for call in calls if isinstance(call["arguments"], str))
        served.check_text("".join(texts), self.param, fields, must_fit=False)
        variables = {**served.settings.default_chat_template_kwargs, **self.variables}
        with blaming(self.param):
            prompt = served.chat_format.render(
                self.messages,
                tools=list(self.tools.values()),
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                chat_template_kwargs=variables,
            )
            served.check_text(prompt.text, self.param, fields, must_fit=must_fit)
            return prompt, served.chat_format.encode(prompt)

    def order(
        self,
        fields: Fields,
        served: Served,
        options: Json,
        delivery: Delivery,
        new_answer: Callable[[Order, Sequence[Completion]], Answer],
    ) -> Order:
        """`options` are SamplingParams'."""
        model = served.read_name(fields)
        use = self._tool_use(served)
        prompt, tokens = self.encode(fields, served)
        reply = served.chat_format.reply_format(prompt, use)
        answer, blamed = self.answer or (None, "tools")
        blamed = "tools" if use and use.required else blamed
        with blaming(blamed):
            source = reply.grammar(answer, served.special_token)
        return Order(
            model=model,
            prompts=[tokens],
            params=ChatParams(**options, reply=reply),
            grammar=served.checked_grammar(source, blamed) if source else None,
            delivery=delivery,
            field_names=FIELD_NAMES | {"prompt": self.param} | self.names,
            new_answer=new_answer,
        )

    def _known_name(self, tool: Fields) -> str:
        if (name := tool.need("name", str)) not in self.tools:
            raise unexpected(tool.path("name"), name, "the name of one of the tools")
        return name

    def _tool_use(self, served: Served) -> ToolUse | None:
        names = self.tools if self.allowed_tools is None else dict.fromkeys(self.allowed_tools)
        tools = [Tool.of(self.tools[name]["function"], self.grammars.get(name)) for name in names]
        required = self.tool_choice == "required"
        if required and not tools:
            raise ApiError("tool_choice asks for a call, but there are no tools", "tool_choice")
        if self.tool_choice == "none" or not tools:
            return None
        use = served.chat_format.tool_use(tools, required=required, parallel=self.parallel_calls)
        if use is None:
            raise ApiError(
                'tool_choice "auto" needs a model whose way of calling tools is known; name a '
                "function, require a call, or start the server with --tool-call-parser",
                "tool_choice",
            )
        return use
