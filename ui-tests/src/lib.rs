//! The compile errors of flextensor's macros. The cases are in `tests/cases`.
