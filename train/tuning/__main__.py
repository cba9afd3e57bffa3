"""`python -m outlast.train.tuning FOLDER`: one node's ranks of the trial in that folder."""

import sys
from pathlib import Path

from ...run.tuning.trial_files import TrialFiles
from .node import run_node

sys.exit(run_node(TrialFiles(Path(sys.argv[1]))))
