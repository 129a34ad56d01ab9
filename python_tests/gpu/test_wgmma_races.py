def test_the_search_that_every_compiled_kernel_gets_finds_the_fault_where_it_is(triton):
    [found] = triton.run("python_tests.gpu.racy_product")
    assert bool(found) == triton.is_oldest
