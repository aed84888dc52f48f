//! Times every feature, through each interface, on models of many shapes. `scripts/bench` runs it.
//!
//! Arguments name the parts to run; the default is all but `huge`, which writes a checkpoint larger than the RAM.

mod bert;
mod callers;
mod costs;
mod disk;
mod formats;
mod interfaces;
mod models;
mod race;
mod ranges;

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let parts: [(&str, fn()); 8] = [
        ("costs", costs::run),
        ("interfaces", interfaces::run),
        ("models", models::run),
        ("ranges", ranges::run),
        ("callers", callers::run),
        ("formats", formats::run),
        ("disk", disk::run),
        ("huge", models::run_huge),
    ];
    for (name, run) in parts {
        if wanted.iter().any(|part| part == name) || (wanted.is_empty() && name != "huge") {
            println!("\n### {name}\n");
            run();
        }
    }
}
