"""What `outlast report` and `outlast simulate` print: figures from a ledger, as JSON or text."""
