# The interactor then fails of the end of its input.
raise SystemExit(3)
