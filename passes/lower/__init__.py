"""From the graph with a cache to what one back end runs best."""
