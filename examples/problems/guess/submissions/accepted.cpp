#include <cstdio>

int main() {
  char reply = 0;
  for (int low = 1, high = 1000000; reply != '=';) {
    int guess = (low + high) / 2;
    std::printf("%d\n", guess);
    std::fflush(stdout);
    if (std::scanf(" %c", &reply) != 1) return 1;
    if (reply == '<') high = guess - 1; else low = guess + 1;
  }
}
