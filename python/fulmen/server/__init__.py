"""`fulmen serve`: OpenAI's completion and chat interfaces over HTTP.

The process:   command, settings, lifecycle, served
HTTP:          app, errors, responses, metrics
Requests in:   body, fields, options, completions, chat, messages, prompts, tools, grammars,
               tokens
The engine:    engine_thread, job
Answers out:   choices, logprobs, reply, harmony
"""
