FROM box
COPY --parents dir/sub/two a.txt /all/
COPY --parents dir/./sub/two /pivot/
