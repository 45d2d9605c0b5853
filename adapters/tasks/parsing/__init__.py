"""Reading chats, cells and typed requests, for the built-in tasks."""
