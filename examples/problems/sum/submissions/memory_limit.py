n = int(input())
table = b"x" * (1000 * n)
print(n * (n + 1) // 2)
