"""Models and tokenizers that were made elsewhere: finding, downloading, checking and copying them.

This is the only part of Outlast that talks to the Hugging Face hub. A command that starts, plans or
submits a run calls `resolving.resolve_settings`, and `fetching.fetch_weights`, by way of
`saving.initial`, before its ranks start. A command that only looks at a run calls
`copies.load_stored_settings`, which stays offline.
"""
