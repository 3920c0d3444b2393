"""Constrained decoding: answers that are sure to be JSON of a schema, a choice or a tool call.

llguidance computes which tokens may come next. lit_sft tells it what each token spells
(`matcher`), and what an answer looks like in the model's chat format (`grammar`).
"""
