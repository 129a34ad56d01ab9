"""`python -m python_tests.gpu.planes_code CASE...`: counts what a warp of quantized_attention does for a page."""

import collections
import json
import re
import sys

from python_tests.gpu.attention_code import main_loop
from python_tests.gpu.compiling import compiled, dump
from python_tests.ops import quantized_cases

if __name__ == "__main__":
    for name in sys.argv[1:]:
        attend = compiled(quantized_cases.launches(90, **quantized_cases.COMPILED[name])[0], 90)
        print(json.dumps(collections.Counter(re.findall(r"^(?:@\S+ +)?(\w+)", main_loop(dump(attend, "-sass")), re.M))))
