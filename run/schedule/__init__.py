"""What a run trains on and with at each step, and what may alter that."""

from .resuming import check_schedule
from .schedule import TrainingSchedule

__all__ = ["TrainingSchedule", "check_schedule"]
