"""Values that every layer shares. Nothing here starts a thread or imports torch."""
