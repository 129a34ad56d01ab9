"""`python -m python_tests.gpu.planes_code ARCH JSON`: counts what a warp of quantized_attention does for a page."""

import collections
import json
import re
import sys

from python_tests.gpu.attention_code import main_loop
from python_tests.gpu.compiling import compiled, dump
from python_tests.ops import quantized_cases

if __name__ == "__main__":
    arch = int(sys.argv[1])
    attend = compiled(quantized_cases.launches(arch, **json.loads(sys.argv[2]))[0], arch)
    names = re.findall(r"^(?:@\S+ +)?(\w+)", main_loop(dump(attend, "-sass")), re.MULTILINE)
    print(json.dumps({"instructions": collections.Counter(names), "shared": attend.metadata.shared}))
