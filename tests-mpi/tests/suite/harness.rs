//! The harness fails a case for each of the reasons that it promises.

use braid_tests_mpi::*;
use rstest::rstest;

#[rstest]
#[should_panic(expected = "only this rank fails")]
fn a_failure_on_one_rank_fails_the_case(#[values(0, 1)] failing: usize) {
    on_ranks(2, Ground::Tcp, Env::default(), |rank| {
        assert_ne!(rank.index, failing, "only this rank fails");
    });
}

#[test]
#[should_panic(expected = "unexpected warnings")]
fn an_unexpected_warning_fails_the_case() {
    on_ranks(1, Ground::Tcp, Env::default().lanes(0), |rank| {
        rank.plugin();
    });
}
