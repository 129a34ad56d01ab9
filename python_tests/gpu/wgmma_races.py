"""Finds two faults of ptxas 12.8, with which Triton 3.6 assembles for Hopper.

wgmma reads its register operand while later instructions run, and ptxas before 13.3 may overwrite it before the wait.
And once ptxas before 13.0 has unrolled a loop of wgmma, an integer instruction reads an accumulator's first value.
"""

import re

NO_RESULT = re.compile(r"ST|RED|BAR|BRA|LDGSTS|WARPSYNC|NANOSLEEP|RET|HGMMA|QGMMA|IGMMA")


def written(instruction):
    found = re.match(r"(?:@\S+ +)?(\S+) +(?:U?P\w+, )?R(\d+)", instruction)
    if not found or NO_RESULT.match(found[1]):
        return set()
    name, *suffixes = found[1].split(".")
    count = 4 if {"128", "4"} & {*suffixes} or name == "HMMA" else 2 if {"64", "WIDE", "2"} & {*suffixes} else 1
    if name == "CS2R":
        count = 1 if "32" in suffixes else 2
    return set(range(int(found[2]), int(found[2]) + count))


def races(sass):
    """The instructions that can write an operand in flight, on any path through the code."""
    code = {int(address, 16): text.strip() for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    found, seen, paths = set(), set(), [(0, (frozenset(),))]
    while paths:
        address, groups = state = paths.pop()  # the operands of each group in flight; the last is still open
        if state in seen or address not in code:
            continue
        seen.add(state)
        text = code[address]
        if any(group & written(text) for group in groups if group):
            found.add(f"{address:04x} {text}")
        if operand := re.search(r"GMMA\S* R\d+, R(\d+)", text):
            groups = (*groups[:-1], groups[-1] | {int(operand[1]) + part for part in range(4)})
        if wait := re.search(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", text):
            groups = groups[-1 - int(wait[1], 16) :]
        elif "GMMA" in text and "gsb0" in text:
            groups = (*groups[-8:], frozenset())
        if jump := re.search(r"\bBRA\b.*0x(\w+)", text):
            paths.append((int(jump[1], 16), groups))
        if not re.fullmatch(r"BRA 0x\w+|EXIT", text):
            paths.append((address + 16, groups))
    return sorted(found)


def stale_reads(ptx):
    """The integer instructions on an accumulator that was given a first value. Triton 3.6 negates with a xor."""
    accumulators = set(re.findall(r"%\w+", " ".join(re.findall(r"wgmma\.mma_async\S*\.f32\.\S* {(.*?)}", ptx))))
    accumulators &= set(re.findall(r"mov\.b32\s+(%\w+),", ptx))
    instructions = re.findall(r"^\s*((?!mov|st|selp|shfl)\w+\.[\w.]*[bsu]32\s+%\w+,(.*));", ptx, re.MULTILINE)
    return [text for text, operands in instructions if accumulators.intersection(re.findall(r"%\w+", operands))]
