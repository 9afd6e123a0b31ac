"""Prompts whose continuation depends on their early tokens, so that wrong KV shows."""

import random

SHORT = (
    "The capital of France is",
    "def fibonacci(n):",
    "Hi",
    "Ada keeps bees, Ben repairs clocks and Cleo paints boats. The one who repairs clocks is",
)

_NAMES = ("Ada", "Ben", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "June")
_THINGS = ("lamp", "kettle", "violin", "ladder", "compass", "blanket", "hammer", "basket")
_PLACES = ("attic", "garden", "cellar", "kitchen", "garage", "library", "harbor", "station")


def story(seed, sentences=36):
    """About 8 tokens a sentence. Two seeds share no page, so neither hits the other's cache."""
    pick = random.Random(seed).choice
    facts = [
        f"{pick(_NAMES)} left the {pick(_THINGS)} in the {pick(_PLACES)}." for _ in range(sentences)
    ]
    return f"Report {seed}. {' '.join(facts)} To repeat the report from its start: Report"
