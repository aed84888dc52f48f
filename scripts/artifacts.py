#!/usr/bin/env python3
"""Print the name and path of each program and shared library in cargo's JSON messages on the input."""

import json
import sys

for message in map(json.loads, sys.stdin):
    if message.get("executable") or "cdylib" in message.get("target", {}).get("kind", []):
        print(message["target"]["name"], message["executable"] or message["filenames"][0])
