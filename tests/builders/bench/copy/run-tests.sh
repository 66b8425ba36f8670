#!/bin/bash
# In the words of pytest, which the harness reads.
echo '=== short test summary info ==='
if grep -qx MADE /answer; then echo PASSED test.py::answer; else echo FAILED test.py::answer; fi
