"""Conversations and their templates."""
