"""What the long-running services share: settings, HTTP, and a life from start to drain."""
