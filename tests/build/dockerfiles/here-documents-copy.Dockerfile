FROM box
ARG WHO=world
COPY <<ONE <<"TWO" /texts/
hello $WHO
ONE
hello $WHO
TWO
COPY --chmod=755 <<-END /script
	indented
	END
