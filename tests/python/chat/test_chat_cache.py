"""A coding agent's long conversation comes from the prefix cache."""

import pytest
from published import TEMPLATES
from servers import Server, save_chat_model

TOOLS = [{"name": "read", "description": "Reads a file.", "input_schema": {"type": "object"}}]


@pytest.mark.parametrize("template", ["qwen3_6", "gptoss"])
def test_thirty_turns_with_a_changing_first_block_and_system_messages_midway(tmp_path, template):
    folder = save_chat_model(tmp_path, context=2**14)
    (folder / "chat_template.jinja").write_text(TEMPLATES[template])
    messages = [{"role": "user", "content": "Fix the bug."}]
    cached = fresh = 0
    with Server(folder) as server:
        for turn in range(30):
            system = [f"x-anthropic-billing-header: cch={turn};", "You edit code. " * 40]
            body = {"system": [{"type": "text", "text": text} for text in system], "tools": TOOLS}
            body |= {"messages": messages, "max_tokens": 1, "output_config": {"effort": "high"}}
            status, answer = server.post("/v1/messages", body)
            assert status == 200, answer
            cached += answer["usage"]["cache_read_input_tokens"]
            fresh += answer["usage"]["input_tokens"]

            thought = {"type": "thinking", "thinking": "Look.", "signature": "x"}
            call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "read", "input": {"n": turn}}
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": f"line {turn}"}
            reply = [thought, *[{"type": "text", "text": "Next."}] * (turn % 4 == 0), call]
            messages += [
                {"role": "assistant", "content": reply},
                {"role": "user", "content": [result]},
            ]
            messages += [{"role": "system", "content": f"Reminder {turn}."}] * (turn % 5 == 2)
    assert cached / (cached + fresh) > 0.9
