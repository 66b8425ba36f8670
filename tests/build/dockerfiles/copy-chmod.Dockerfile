FROM box
COPY --chmod=0600 a.txt /private
COPY --chmod=755 dir/sub/two dir/one /open/
