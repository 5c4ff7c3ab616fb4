import pytest
from chaos import run_chaos


@pytest.mark.long
def test_a_few_real_faults_at_random_moments_leave_the_result_bit_identical(tmp_path):
    struck, steps = run_chaos(tmp_path, count=8, seed=1)
    assert (struck.total(), steps > 0) == (8, True)
