"""Watches a run from outside its job, so that someone hears when the job cannot say so itself."""
