"""Reads a chat model's reply as reasoning, content and tool calls."""
