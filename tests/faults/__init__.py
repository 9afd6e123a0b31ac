"""Each way in which hand-offs fail in the field, with real processes, signals and servers."""
