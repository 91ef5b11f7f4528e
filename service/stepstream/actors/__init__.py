"""The Ray actors, which only wrap plain objects, and the code that starts and calls them."""
