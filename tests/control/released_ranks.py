"""Runs a prefill and a decode rank named "both" until its input ends. Decode refuses a flush."""

import sys

import kvbus
from kvbus import control


def refuse(command, deadline):
    raise kvbus.KVBusError("the cache is busy")


if __name__ == "__main__":
    layout = kvbus.KVLayout.mla(layers=1, latent_dim=8, dtype="float16", page_size=1)
    options = {"nats": sys.argv[1], "cluster": sys.argv[2]}
    prefill, decode = (
        kvbus.KVManager(role, "both", kvbus.KVPool.allocate(layout, pages=1), **options)
        for role in ("prefill", "decode")
    )
    decode.on_command(control.Flush, refuse)
    print(kvbus.__file__, flush=True)
    sys.stdin.read()
