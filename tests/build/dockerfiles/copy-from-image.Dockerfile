FROM scratch
COPY --from=box /etc/passwd /users
