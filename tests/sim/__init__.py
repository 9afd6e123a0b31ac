"""The production state machines and handles, in a world that one seed decides."""
