"""Reading chats and typed requests, for the built-in tasks."""
