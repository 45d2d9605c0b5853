"""Messages, and the chat template that turns them into tokens."""
