# SWE-ReX's own Dockerfile downloads and compiles Python. In this stand-in for its base, the tools for that only
# leave the files that its later steps want. The server that it starts is the real one, from a bind at $PACKAGES.
FROM deb:12
ARG PACKAGES
COPY --chmod=755 <<-END /stand-in/swerex-remote
	#!/bin/sh
	[ "\$1" = --version ] || exec $PACKAGES/bin/swerex-remote "\$@"
END
COPY --chmod=755 <<-END /usr/local/bin/wget
	#!/bin/sh
	mkdir Python-3.11.8; ln -s /usr/bin/true Python-3.11.8/configure; tar -czf Python-3.11.8.tgz Python-3.11.8
END
COPY --chmod=755 <<-END /usr/local/bin/make
	#!/bin/sh
	mkdir -p /root/python3.11/bin; cp -a /stand-in/. /root/python3.11/bin
END
RUN ln -s /usr/bin/python3 /stand-in/python3; ln -s /usr/bin/true /stand-in/pip3; ln -s /usr/bin/true /usr/local/bin/apt-get
