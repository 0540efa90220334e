"""Seeded programs give eager's values, gradients, dtypes, strides and aliases."""

import pytest

import random_programs


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.full] * (seed >= 40)) for seed in range(400)]
)
def test_a_program(backend, full_precision, seed):
    random_programs.check(seed)
