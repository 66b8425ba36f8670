#!/bin/bash
grep -cx MADE /answer >/logs/verifier/reward.txt
