from prefetch._core.pacer import Pacer


def test_a_lone_caller_is_never_held():
    pacer = Pacer(64)
    pacer.answered(1, 1, pass_time=1.0, now=0.0)
    assert pacer.how_long_to_wait(0, 0.0) is None
    pacer.arrived += 1
    assert pacer.how_long_to_wait(1, 0.0) is None


def test_a_batch_waits_for_those_just_answered_for_about_half_a_pass():
    pacer = Pacer(64)
    pacer.answered(4, 4, pass_time=1.0, now=0.0)
    missing, seconds = pacer.how_long_to_wait(4, 0.0)
    assert missing == 4 and 0.5 <= seconds < 0.51
    pacer.arrived += 4
    assert pacer.how_long_to_wait(8, 0.1) is None


def test_a_full_batch_leaves_at_once():
    pacer = Pacer(8)
    pacer.answered(8, 8, pass_time=1.0, now=0.0)
    assert pacer.how_long_to_wait(8, 0.0) is None


def test_callers_that_stayed_away_are_not_waited_for_again():
    pacer = Pacer(64)
    pacer.answered(4, 4, pass_time=1.0, now=0.0)
    assert pacer.how_long_to_wait(4, 0.6) is None
    pacer.answered(4, 4, pass_time=1.0, now=2.0)
    assert pacer.how_long_to_wait(4, 2.0) is None


def test_callers_that_have_not_been_woken_yet_are_not_late():
    pacer = Pacer(64)
    pacer.answered(4, 4, pass_time=1.0, now=0.0)
    assert pacer.how_long_to_wait(4, 0.6, asleep=2)[1] < 0.001
    assert pacer.how_long_to_wait(4, 0.7) is None
