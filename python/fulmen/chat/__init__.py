"""Conversations: from messages to tokens, and from tokens to a reply."""
