"""What happens around the loops: the run folder, checkpoints, results, reports and signals.

These callbacks read the module and each other, and write only files and logs.
"""
