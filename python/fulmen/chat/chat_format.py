"""The one path from a conversation to tokens, and to the reader of its reply."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fulmen.chat.conversation import Conversation, Message, function_of, read_conversation
from fulmen.chat.escaping import Escaper
from fulmen.chat.formats import CALL_FORMATS, REASONING_FORMATS, find_format, harmony, hermes, llama
from fulmen.chat.lark import SpecialToken
from fulmen.chat.prompts import Prompter
from fulmen.chat.reader import Stage
from fulmen.chat.reply import ReplyFormat
from fulmen.chat.template import ChatTemplate
from fulmen.chat.tools import Tool, ToolUse
from fulmen.llm.grammar import rule_of
from fulmen.llm.output_processor import ChatParams
from fulmen.llm.params import SamplingParams
from fulmen.llm.tokenizer import Tokenizer


class Prompt(NamedTuple):
    """A rendered conversation."""

    text: str
    escaped: str
    stage: Stage


class ChatFormat:
    """A model's template, and its ways of writing reasoning and calls, which the template shows
    unless a parser is named."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        source = "".join(template.sources)
        if call_parser in harmony.CALLS.parsers:
            reasoning_parser = harmony.REASONING.parsers[0]
        elif call_parser == "auto" and reasoning_parser in harmony.REASONING.parsers:
            call_parser = harmony.CALLS.parsers[0]
        self.reasoning = find_format(REASONING_FORMATS, reasoning_parser, source)
        self.calls = find_format(CALL_FORMATS, call_parser, source)
        if self.calls is harmony.CALLS:  # Its calls can't be read without its channels.
            self.reasoning = harmony.REASONING

        reasoning_tags = self.reasoning.tags if self.reasoning else set()
        tags = reasoning_tags | (self.calls or hermes.CALLS).tags
        self._escaper = Escaper(tokenizer, " ".join([source, *tags]), reasoning_tags)
        # They stand for the tags of reasoning while a system message is escaped.
        self._stand_ins = f"{self._escaper.mark}(", f"{self._escaper.mark})"
        self._prompter = Prompter(
            template, self._escaper.mark, self.calls or hermes.CALLS, self.reasoning
        )
        if call_parser == "auto" and not self.calls and not self._prompter.shows_tools:
            self.calls = hermes.CALLS  # The prompter then shows the model how.

    def render(
        self,
        messages: object,
        *,
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        variables = dict(chat_template_kwargs or {})
        tools = variables.pop("tools", tools)
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables.setdefault("add_generation_prompt", add_generation_prompt)
        try:
            plain = read_conversation(messages, tools, self._stand_ins)
            escaped = [self._escaped(message) for message in plain.messages]
            conversation = Conversation(escaped, self._escaper.escape(plain.tools))
            variables = self._escaper.escape(variables)
        except RecursionError:
            raise ValueError("messages or tools are nested too deeply") from None
        if continue_final_message:
            text, stage = self._render_unfinished(conversation, variables)
        else:
            text = self._prompter.render(conversation, variables)
            stage = self._stage_after(text.rstrip())
        return Prompt(self._escaper.unescape(text), text, stage)

    def encode(self, prompt: Prompt) -> list[int]:
        return self._escaper.encode(prompt.escaped)

    def tool_use(self, tools: list[Tool], *, required: bool, parallel: bool) -> ToolUse | None:
        """None if calls can't be told from text. A grammar makes any model write bare JSON."""
        calls = self.calls or (llama.CALLS if required else None)
        return ToolUse(tools, calls, required, parallel) if calls and tools else None

    def reply_format(self, prompt: Prompt, use: ToolUse | None) -> ReplyFormat:
        return ReplyFormat(self.reasoning, prompt.stage, use)

    def request(
        self,
        messages: object,
        params: SamplingParams,
        special_token: SpecialToken,
        *,
        tool_choice: str = "auto",
        **options: Any,
    ) -> tuple[list[int], SamplingParams]:
        """What `LLM.chat` asks of the engine. `options` are `render`'s."""
        if tool_choice not in ("auto", "required", "none"):
            expected = 'expected "auto", "required" or "none"'
            raise ValueError(f"tool_choice is {tool_choice!r}; {expected}")
        prompt = self.render(messages, **options)
        tools = [Tool.of(function_of(tool)) for tool in options.get("tools") or ()]
        if tool_choice == "required" and not tools:
            raise ValueError('tool_choice is "required", but there are no tools')
        use = self.tool_use(tools, required=tool_choice == "required", parallel=True)
        reply = self.reply_format(prompt, None if tool_choice == "none" else use)
        wanted = params.structured_outputs
        grammar = reply.grammar(None if wanted is None else rule_of(wanted), special_token)
        given = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
        given |= {"structured_outputs": grammar and {"grammar": grammar}, "reply": reply}
        return self.encode(prompt), ChatParams(**given)

    def _escaped(self, message: Message) -> Message:
        """Only the tags of reasoning stay tokens: those around a system message's thinking parts,
        and those of a reply that a client stored with its reasoning."""
        escape = self._escaper.escape
        escaped: Message = escape(message)
        tags = self.reasoning
        if message["role"] == "system":
            real = (tags.opening, tags.closing) if tags else ("\n", "\n")
            for stand_in, tag in zip(self._stand_ins, real, strict=True):
                escaped["content"] = escaped["content"].replace(stand_in, tag)
        elif tags and not tags.before_answer and message["role"] == "assistant":
            space, opening, rest = message["content"].partition(tags.opening)
            if opening and not space.strip():
                thought, closing, answer = rest.partition(tags.closing)
                escaped["content"] = space + opening + escape(thought) + closing + escape(answer)
        return escaped

    def _stage_after(self, text: str) -> Stage:
        """A template can open the reasoning for the model, or close it to turn it off."""
        if self.reasoning and text.endswith(self.reasoning.opening):
            return Stage.REASONING
        if self.reasoning and text.endswith(self.reasoning.before_answer or self.reasoning.closing):
            return Stage.ANSWER
        return Stage.OPEN

    def _render_unfinished(
        self, conversation: Conversation, variables: dict[str, Any]
    ) -> tuple[str, Stage]:
        """Up to the last word of the last message."""
        *messages, last = conversation.messages
        if variables["add_generation_prompt"]:
            raise ValueError("continue_final_message can't be used with add_generation_prompt")
        if "tool_calls" in last:
            raise ValueError("continue_final_message needs a last message without tool calls")
        content, tags = last["content"], self.reasoning
        if tags and content.lstrip().startswith(tags.opening) and tags.closing not in content:
            # Templates take reasoning for finished, so this follows the generation prompt.
            begun = variables | {"add_generation_prompt": True}
            text = self._prompter.render(conversation._replace(messages=messages), begun)
            if self._stage_after(text.rstrip()) is Stage.REASONING:
                text = text[: text.rindex(tags.opening)]
            return text + content, Stage.REASONING

        end = f"{self._escaper.mark}!"
        messages.append(last | {"content": f"{content}{end} "})
        text = self._prompter.render(conversation._replace(messages=messages), variables)
        before, _, after = text.rpartition(end)
        # A template that trims messages has never shown the model one that ends in a space.
        return before if after.startswith(" ") else before.rstrip(), Stage.ANSWER
