import os

# A stack's settings come from its files alone.
for name in [name for name in os.environ if name.startswith("KVBUS_")]:
    del os.environ[name]
os.environ["no_proxy"] = "*"
