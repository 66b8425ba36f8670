# Both wait for the other.
input()
