"""Each module prints a table and writes JSON. Run them from the checkout, with `python -m`."""
