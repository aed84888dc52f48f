//! Feeds one of the parsers, which `PARSER` names, with any bytes. None may panic, hang or read out of bounds.
#![no_main]
#![allow(dead_code, unused_imports, unfulfilled_lint_expectations)]

#[path = "../../flextensor/src/atomic.rs"]
mod atomic;
#[path = "../../flextensor/src/codec/mod.rs"]
mod codec;
#[path = "../../flextensor/src/sources/segment/label.rs"]
mod label;
#[path = "../../flextensor/src/patterns/mod.rs"]
mod patterns;
#[path = "../../flextensor/src/sources/checkpoint/pickle.rs"]
mod pickle;
#[path = "../../flextensor/src/sources/checkpoint/state_dict.rs"]
mod state_dict;
#[path = "../../flextensor/src/profile/stored.rs"]
mod stored;
#[path = "../../flextensor/src/text.rs"]
mod text;

/// Takes the place of the library's, which needs tch.
mod error {
    #[derive(Debug)]
    pub enum Error {
        Model(String),
        Pattern { pattern: String, problem: String },
    }

    pub type Result<T, E = Error> = std::result::Result<T, E>;

    impl Error {
        pub fn file(_: &std::path::Path, problem: impl Into<String>) -> Self {
            Self::Model(problem.into())
        }

        pub fn io(_: &str, _: &std::path::Path) -> impl FnOnce(std::io::Error) -> Self {
            |error| Self::Model(error.to_string())
        }
    }
}

use codec::{Isa, Layout};
use patterns::{Name, Schema, Selection};

fn pattern(bytes: &[u8]) {
    static LAYER: Schema = Schema::Module { class: "a::Layer", fields: &[("up", &Schema::Tensor), ("", &Schema::Map(&Schema::Tensor))] };
    static MODEL: Schema = Schema::Module { class: "Model", fields: &[("layers", &Schema::List(&LAYER))] };
    let text = String::from_utf8_lossy(bytes);
    let (pattern, path) = text.split_once('\n').unwrap_or((&text, "layers.0.up"));
    let (patterns, names) = ([pattern.to_owned()], [Name { path: path.into(), classes: vec!["a::Layer"] }]);
    let refusal = patterns::check(&MODEL, pattern).map(|message| message.as_str().len());
    if let Ok(selection) = Selection::parse(&patterns, &[]) {
        assert_eq!(selection.selects(&names), selection.require_matches(names.iter()).is_ok());
        assert!(refusal.is_none() || path != "layers.0.up" || !selection.selects(&names));
    }
}

fn packed(bytes: &[u8]) {
    let Some((&[layout, damaged], rest)) = bytes.split_first_chunk() else { return };
    let layout = [Layout::Brain, Layout::Half, Layout::Single, Layout::Widened][usize::from(layout % 4)];
    let (damage, raw) = rest.split_at(rest.len().min(usize::from(damaged)));
    let raw = &raw[..raw.len() / 4 * 4];
    let (shape, mut packed) = codec::encode_whole(Isa::best(), layout, raw).unwrap();
    let decode = |isa, packed: &[u8]| {
        let mut out = vec![0; raw.len()];
        codec::decode(isa, &shape, packed, 0, &mut out).map(|()| out)
    };
    assert!(Isa::available().all(|isa| decode(isa, &packed).unwrap() == raw));
    for &[low, high, byte] in damage.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % packed.len();
        packed[at] = byte;
    }
    assert!(Isa::available().all(|isa| decode(isa, &packed) == decode(Isa::best(), &packed)));
}

fn profile(bytes: &[u8]) {
    let mut wanted = stored::Stored::new(std::iter::empty(), "cpu");
    wanted.model = serde_json::from_str::<stored::Stored>(include_str!("../data/profile-format-1.json")).unwrap().model;
    if let Ok(found) = wanted.parse(&String::from_utf8_lossy(bytes)) {
        assert!(found.steps.iter().all(|(_, seconds)| seconds.is_finite() && *seconds >= 0.0));
    }
}

fn segment(bytes: &[u8]) {
    let Some((&count, damage)) = bytes.split_first() else { return };
    let has: Vec<_> = (0..count).map(|at| at % 3 == 0).collect();
    let mut label = label::write(7, &has);
    label.iter_mut().zip(damage).for_each(|(byte, flip)| *byte ^= flip);
    for start in [&label[..], &label[..damage.len().min(label.len())], damage] {
        if let label::Label::Whole(found) = label::read(start, 7, has.len()) {
            assert_eq!(found, has);
        }
    }
}

/// The bytes are an archive, or else a pickle by itself.
fn archive(bytes: &[u8]) {
    let mut pickle = Vec::new();
    if let Ok(mut zip) = zip::ZipArchive::new(std::io::Cursor::new(bytes)) {
        let _ = zip.by_index_raw(0).map(|mut first| std::io::Read::read_to_end(&mut first, &mut pickle));
    }
    for view in state_dict::views_in(if pickle.is_empty() { bytes } else { &pickle }).into_iter().flatten() {
        assert!(view.bytes.start <= view.bytes.end && view.strides.is_none_or(|it| it.len() == view.shape.len()));
        assert!(view.nested_key.is_none_or(|start| view.key.is_char_boundary(start)));
    }
}

static PARSER: std::sync::LazyLock<fn(&[u8])> = std::sync::LazyLock::new(|| match std::env::var("PARSER").as_deref() {
    Ok("archive") => archive,
    Ok("pattern") => pattern,
    Ok("packed") => packed,
    Ok("profile") => profile,
    Ok("segment") => segment,
    _ => panic!("set PARSER to archive, pattern, packed, profile or segment"),
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| PARSER(bytes));
