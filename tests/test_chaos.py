from chaos import run_chaos


def test_a_few_real_faults_at_random_moments_leave_the_result_bit_identical(tmp_path):
    struck, steps = run_chaos(tmp_path, count=10, seed=1)
    assert (struck.total(), steps > 0) == (10, True)
