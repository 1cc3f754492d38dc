"""Conversations: how they become prompts, and how replies become events. It knows no API."""
