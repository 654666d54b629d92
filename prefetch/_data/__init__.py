"""The values that all layers share. Nothing here starts a thread, and only `tensors` imports torch.

A sample is a `tree` of `leaves`. `encode` copies it into `rows`, whose `layout` says how to read
them. `messages` carry rows to the engine and back, and `decode` makes the caller's result of them.
"""
