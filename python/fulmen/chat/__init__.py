"""Conversations: from messages to tokens, and from tokens to a reply. Start at chat_format.

To tokens:   conversation, escaping, prompts, repairs, template
To a reply:  reply, reader, scanner, literals
For both:    formats, arguments, tools, lark
"""
