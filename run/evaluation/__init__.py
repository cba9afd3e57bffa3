"""What `outlast eval` decides before it starts ranks: the text to read, and the layout."""
