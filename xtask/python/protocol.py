"""Answers xtask's requests: one JSON object a line, in which "do" names the method to call."""

import json
import os
import sys


def serve(target: object) -> None:
    # Libraries print too, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print("{}", file=answers, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        try:
            answer = getattr(target, request.pop("do"))(**request)
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)
