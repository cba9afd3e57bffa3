"""What a rank can say about itself while it is stuck."""
