"""Running under Slurm: submitting, starting agents in an allocation, and going on in a new job.

`outlast submit` checks a run (`preflight`), freezes its code and settings (`submission`,
`batch_script`) and queues the first (`submitting`) of a chain of jobs (`job_chain`). In each `job`,
the `scheduler` starts the agents as `steps`, and a `sentinel` on a few nodes to queue the next job
if the supervisor dies. `ending` records why a chain has ended when no supervisor can.

`spare_jobs` get the run more nodes, each of which runs `spare_node`.
A run that stays short of nodes moves to a job of `full_size`, which is then its one successor.

`commands` calls Slurm's programs, and `queue` and `site` read their answers.
"""
