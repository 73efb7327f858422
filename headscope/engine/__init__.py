"""Running a model: the pass, its edits and observers, the swapped attention, and replay."""
