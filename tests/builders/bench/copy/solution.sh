#!/bin/bash
cp /built /answer
