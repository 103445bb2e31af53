"""`fulmen serve`: OpenAI's and Anthropic's interfaces over HTTP.

The process:   command, command_line, nodes, settings, lifecycle, served
HTTP:          app, routes, trainer_routes, keys, admission, errors, sending, metrics
Requests in:   intake, body, fields, options, order, completions, tokens
Conversations: dialogue, agents, chat_completions/, responses/, messages/
The engine:    engine_thread, job
Answers out:   choice_list, choices, part_answer, logprobs, json_text
"""
