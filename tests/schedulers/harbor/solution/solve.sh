#!/bin/bash
id -un | sudo tee /etc/answer
