#!/bin/bash
grep -cx dev /etc/answer >/logs/verifier/reward.txt
