FROM box
RUN <<END
echo one >/lines
# A comment of the script
echo two >>/lines
END
RUN cat >/first <<ONE && cat >/second <<'TWO'
$((1 + 1))
ONE
$((1 + 1))
TWO
RUN <<END
#!/bin/awk -f
BEGIN { print "awk" >"/by-awk" }
END
