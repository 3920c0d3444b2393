"""From a record's messages to tokens under any chat template, and back.

Every answer is learned after exactly the tokens that the model would be given to generate it, and
ends with the token that stops generation. Start reading at `format.py`.
"""
