"""Copies, sends, describes and updates the user's model.

Keep this file free of imports: `pickling` and `program` must load without torch.
"""
