# It fails of the end of its input, after the interactor has given up.
for guess in range(1, 1000001):
    print(guess, flush=True)
    if input() == "=":
        break
