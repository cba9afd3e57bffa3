"""Watches a run from outside its job, so that someone hears when the job cannot say so itself.

`watcher` is the loop: `poller` observes the run, `rules` decides which alert is due, `alert_queue`
keeps it until one of the `hooks` has delivered it, and `uploader` keeps W&B up to date.
"""
