"""KVManager, its handles, and the actor thread that drives the protocol for one rank."""
