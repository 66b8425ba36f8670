FROM box
ENTRYPOINT ["/bin/echo", "a b"]
CMD echo "$HOME" \
    and more
