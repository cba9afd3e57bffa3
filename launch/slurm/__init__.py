"""Running under Slurm: submitting, starting agents in an allocation, and going on in a new job."""
