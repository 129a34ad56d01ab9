"""Other libraries' GPU kernels, by the op that they rival. A library is imported only when its rival is bound."""

import dataclasses

from bench.peers import flash_mla, flashinfer, sglang, vllm

RIVALS = {}
for package, peer in dict(flash_mla=flash_mla, flashinfer=flashinfer, sglang=sglang, vllm=vllm).items():
    for op, rival in peer.RIVALS:
        RIVALS[op] = (*RIVALS.get(op, ()), dataclasses.replace(rival, package=package, devices=("cuda",)))
