"""Layouts, pools and the planner: what lies where, and what goes to whom."""
