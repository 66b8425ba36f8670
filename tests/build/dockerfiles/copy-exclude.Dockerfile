FROM box
COPY --exclude=*.txt --exclude=dir/sub --exclude=*.tar* . /some/
