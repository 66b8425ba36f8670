#include <cstdio>

long long sum(volatile long long n) { return n == 0 ? 0 : sum(n - 1) + n; }

int main() {
  long long n;
  if (std::scanf("%lld", &n) == 1) std::printf("%lld\n", sum(n));
}
