"""One base and its adapters behind a page."""
