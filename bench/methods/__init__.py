"""Evidence for the methods: one script each, run as `python -m bench.methods.<name> DATA`."""
