"""From a prompt to an answer: the router, the history and the tool loop."""
