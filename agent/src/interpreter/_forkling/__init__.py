"""The parts of the guest's Python interpreter, under a name that hides no module of the user's."""
