"""Asks a gateway for a completion, and holds or releases the workers behind it."""

from kvbus import control

HOLD, GO = control.SlowDown(3600), control.SlowDown(0)


def complete(client, prompt="hello", **options):
    answer = client.completions.create(model="synthetic", prompt=prompt, max_tokens=999, **options)
    return answer if options.get("stream") else answer.choices[0].text
