"""What the journal means. Nothing here writes to the journal, or can stop a run.

- `ledger` accounts for a run's time, steps and nodes. The rest takes its figures from there.
- `summary` and `page` present them as JSON, text and HTML, and `live` while the run trains.
- `status` says where a run stands now, without reading its whole history.
- `publish` sends figures to Weights & Biases and Prometheus.
- `watch` sends alerts from outside the job.
"""
