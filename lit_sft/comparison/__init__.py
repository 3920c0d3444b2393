"""Results side by side: which settings differ, and whether the scores do by more than noise."""
