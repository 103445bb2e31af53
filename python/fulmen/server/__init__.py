"""`fulmen serve`: OpenAI's completion and chat interfaces over HTTP.

The process:   command, settings, lifecycle, served
HTTP:          app, routes, errors, sending, metrics
Requests in:   body, fields, options, completions, tokens
Conversations: dialogue, agents, chat_completions/, responses/, messages/
The engine:    engine_thread, job
Answers out:   choices, logprobs
"""
