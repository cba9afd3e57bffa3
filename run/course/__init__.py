"""What a run trains on and with at each step, and what may alter that."""

from .course import Course
from .resuming import check_course

__all__ = ["Course", "check_course"]
