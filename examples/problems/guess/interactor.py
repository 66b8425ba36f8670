"""Answers guesses about the number in the file `input`, and exits 0 if one of 20 is right."""

import sys
from pathlib import Path

secret = int(Path("input").read_text())
for _ in range(20):
    guess = int(input())
    print("=" if secret == guess else "<" if secret < guess else ">", flush=True)
    if secret == guess:
        sys.exit(0)
sys.exit(1)
