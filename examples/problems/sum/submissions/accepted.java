class Main {
  static class Sum {
    static long of(long n) { return n == 0 ? 0 : of(n - 1) + n; }
  }

  public static void main(String[] args) {
    System.out.println(Sum.of(new java.util.Scanner(System.in).nextLong()));
  }
}
