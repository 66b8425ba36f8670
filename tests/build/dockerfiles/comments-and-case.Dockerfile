  # A comment, after spaces
from box As Named

run echo one \
# A comment within an instruction
    two '#' >/seen
  eNv A=1
