def total(n: int) -> int:
    return total(n - 1) + n if n else 0


print(total(int(input())))
