"""`fulmen serve`: OpenAI's and Anthropic's interfaces over HTTP.

The process:   command, command_line, settings, lifecycle, served
HTTP:          app, routes, keys, admission, errors, sending, metrics
Requests in:   intake, body, fields, options, completions, tokens
Conversations: dialogue, agents, chat_completions/, responses/, messages/
The engine:    engine_thread, job
Answers out:   choices, logprobs, json_text
"""
