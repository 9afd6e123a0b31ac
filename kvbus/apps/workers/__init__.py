"""Reference prefill and decode workers for a Hugging Face model. They need [serve]."""
