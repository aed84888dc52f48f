//! Predictions from orders that are written out as letters.

use super::*;
use slotmap::KeyData;

fn id(letter: char) -> RangeId {
    KeyData::from_ffi(1 << 32 | u64::from(letter)).into()
}

fn ids(letters: &str) -> Vec<RangeId> {
    letters.chars().map(id).collect()
}

/// Uses these weights, and returns the letters of those that came as a surprise.
fn surprises(predictor: &mut Predictor, letters: &str) -> String {
    let is_surprise = |&letter: &char| {
        let expected = predictor.upcoming(0).map(|(id, _)| id);
        predictor.observe(id(letter), false, 26);
        expected != Some(id(letter))
    };
    letters.chars().filter(is_surprise).collect()
}

fn next(predictor: &Predictor, count: usize) -> Vec<RangeId> {
    (0..count).map_while(|ahead| predictor.upcoming(ahead)).map(|(id, _)| id).collect()
}

#[test]
fn a_declared_order_repeats_and_a_real_one_replaces_it() {
    let mut predictor = Predictor::default();
    predictor.declare(&ids("abcd"));
    assert_eq!((surprises(&mut predictor, "abcdab"), predictor.is_sure()), (String::new(), true));
    surprises(&mut predictor, "cdacbdacbd");
    assert_eq!(surprises(&mut predictor, "acbdacbd"), "");
}

#[test]
fn a_request_with_a_loop_in_it_is_predicted_whole() {
    let (mut predictor, request) = (Predictor::default(), format!("ab{}xy", "mno".repeat(20)));
    surprises(&mut predictor, &request.repeat(2));
    assert_eq!(surprises(&mut predictor, &request), "");
}

#[test]
fn a_stage_is_recalled_after_a_loop_that_is_longer_than_the_history() {
    let mut predictor = Predictor::default();
    surprises(&mut predictor, &format!("uvwxyz{}", "abc".repeat(30_000)));
    assert_eq!(surprises(&mut predictor, "uvwxyz"), "u");
}

#[test]
fn a_first_backward_pass_retraces_the_forward_pass() {
    assert_eq!(surprises(&mut Predictor::default(), "abcdefgfedcba"), "abcdefgfe");
}

#[test]
fn announcements_come_first_until_they_are_used_or_withdrawn() {
    let mut predictor = Predictor::default();
    predictor.declare(&ids("abc"));
    let entry = predictor.announce(ids("xyx").into_iter().map(|id| (id, true))).unwrap();
    assert_eq!(next(&predictor, 4), ids("xyab"));
    assert!(predictor.observe(id('x'), true, 26) && predictor.is_announced(id('y')));
    assert_eq!(next(&predictor.for_newcomer(), 2), ids("ab"));
    assert!(predictor.withdraw(|_, number| number == entry));
    assert_eq!((next(&predictor, 2), predictor.announce(std::iter::empty())), (ids("ab"), None));
}

#[test]
fn a_weight_that_two_operators_in_a_row_have_used_is_expected_to_be_so_again() {
    let mut predictor = Predictor::default();
    let expected = [('a', false), ('a', true), ('b', false), ('a', false)]
        .map(|(letter, is_repeat)| predictor.expects_reuse(id(letter), is_repeat, 26));
    assert_eq!(expected, [false, true, false, true]);
}
