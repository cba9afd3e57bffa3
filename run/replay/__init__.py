"""The check for silent data corruption, less all that needs torch: its pace and its verdict."""
