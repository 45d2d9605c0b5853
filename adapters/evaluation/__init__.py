"""Every score. A task's own metrics are in `adapters.tasks.metrics`."""
