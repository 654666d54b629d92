"""The values that every layer shares. Nothing here starts a thread or imports torch.

A sample is a `tree` of `leaves`. `encode` copies it into `rows`, whose `layout` says how to read
them. `messages` carry rows to the engine and back, and `decode` makes the caller's result of them.
"""
