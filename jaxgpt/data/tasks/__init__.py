"""Generated tasks. An example is a prompt [P] and an answer [A] of token ids.

A negative id is padding, which may stand before a prompt and after an answer.
"""
