//! One case for each message. `TRYBUILD=overwrite` rewrites the `.stderr` files, which are text that users read.

#[test]
fn each_mistake_gets_its_message() {
    trybuild::TestCases::new().compile_fail("tests/cases/*.rs");
}
