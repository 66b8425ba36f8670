FROM box
RUN --mount=type=secret,id=token wc -c </run/secrets/token >/length
RUN --mount=type=secret,id=token,target=/key,uid=1000,mode=0440 stat -c '%u %a' /key >/attributes
RUN --mount=type=secret,id=absent test ! -s /run/secrets/absent
