int main() { return sum(3) }
