"""Pipeline parallelism: schedules, their interpreter, and the planner."""
