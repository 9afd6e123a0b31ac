"""The time axis of the series that promtool plays."""

MINUTES = 12
STEP_S = 10
STEPS = MINUTES * 60 // STEP_S
BUS_UP = "kvbus_metrics_bus_up"


def steady(value):
    return f"{value}+0x{STEPS}"
