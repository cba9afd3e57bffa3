"""The model without torch: its weights, arithmetic and layout, and Hugging Face's files."""
