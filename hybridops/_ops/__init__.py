"""One folder for each family of ops. registry.py lists them."""
