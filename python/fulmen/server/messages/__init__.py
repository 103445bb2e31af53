"""/v1/messages: Anthropic's interface."""
