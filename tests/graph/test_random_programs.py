"""Seeded programs give eager's values, gradients, dtypes, strides and aliases."""

import pytest

import random_programs


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 40)) for seed in range(400)]
)
def test_a_program(backend, full_precision, seed):
    random_programs.check(seed)


def test_a_program_in_which_a_kernel_writes_the_cast_that_it_was_given(kernels, full_precision):
    random_programs.check(2042)
