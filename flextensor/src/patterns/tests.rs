use super::*;
use proptest::prelude::*;
use serde_json::Value;

fn strings(list: &Value) -> Vec<String> {
    list.as_array().unwrap().iter().map(|text| text.as_str().unwrap().to_owned()).collect()
}

fn named(path: &str) -> Name {
    Name { path: path.to_owned(), classes: Vec::new() }
}

#[test]
fn selects_what_flextensor_selects() {
    let data: &Value = Box::leak(serde_json::from_str(include_str!("../../../tests/data/patterns.json")).unwrap());
    for case in data["cases"].as_array().unwrap() {
        let tree = &data["trees"][case["tree"].as_str().unwrap()];
        let (include, exclude) = (strings(&case["include"]), strings(&case["exclude"]));
        let Ok(selection) = Selection::parse(&include, &exclude) else {
            assert_eq!(case["invalid"], true, "{case}");
            continue;
        };
        let selected = strings(&tree["weights"]).into_iter().enumerate().filter_map(|(index, path)| {
            let modules = tree["modules"].as_array().unwrap().iter();
            let above = modules.filter(|module| path.starts_with(&format!("{}.", module[0].as_str().unwrap())));
            let classes = above.map(|module| module[1].as_str().unwrap()).collect();
            selection.selects(&[Name { path, classes }]).then_some(index)
        });
        assert_eq!(selected.collect::<Value>(), case["selected"], "{case}");
    }
}

#[test]
fn a_pattern_that_matches_nothing_gets_a_suggestion() {
    let names = [Name { path: "model.layers.0.mlp.weight".into(), classes: vec!["llama::Attention"] }];
    for (pattern, expected) in [
        ("model.layer.*", "did you mean `layers`?"),
        ("model.layers.*.mpl", "did you mean `mlp`?"),
        ("class:Atention", "did you mean `Attention`?"),
        ("mlp", "paths look like `model.layers.0.mlp.weight`"),
    ] {
        let include = [pattern.to_owned()];
        let error = Selection::parse(&include, &[]).unwrap().require_matches(names.iter()).unwrap_err();
        assert!(error.to_string().ends_with(expected), "{error}");
    }
}

#[test]
fn patterns_past_the_limits_are_refused() {
    for pattern in ["a".repeat(1025), ["a"; 33].join("."), "a..b".into(), "a.".into(), " ".into()] {
        assert!(Selection::parse(&[pattern], &[]).is_err());
    }
}

fn naive_glob(pattern: &[char], text: &[char]) -> bool {
    match pattern {
        [] => text.is_empty(),
        ['*', rest @ ..] => (0..=text.len()).any(|taken| naive_glob(rest, &text[taken..])),
        [first, rest @ ..] => text.first().is_some_and(|c| first == c || *first == '?') && naive_glob(rest, &text[1..]),
    }
}

fn naive_prefix(pattern: &[String], path: &[String]) -> bool {
    let chars = |text: &String| text.chars().collect::<Vec<_>>();
    match pattern {
        [] => true,
        [star, rest @ ..] if star == "*" => (1..=path.len()).any(|taken| naive_prefix(rest, &path[taken..])),
        [first, rest @ ..] => {
            path.first().is_some_and(|name| naive_glob(&chars(first), &chars(name))) && naive_prefix(rest, &path[1..])
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded(2000))]

    #[test]
    fn matcher_agrees_with_the_rule_written_out(
        pattern in prop::collection::vec("\\*|[aé*?]{1,3}", 1..4),
        path in prop::collection::vec("[aé]{1,3}", 1..6),
    ) {
        let include = [pattern.join(".")];
        let selected = Selection::parse(&include, &[]).unwrap().selects(&[named(&path.join("."))]);
        prop_assert_eq!(selected, naive_prefix(&pattern, &path));
    }
}
