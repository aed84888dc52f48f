use super::*;
use crate::sources::Memory;

fn label(name: &str) -> Label {
    Label { name: name.into(), ..Label::default() }.with_elements(1 << 20, Some(tch::Kind::BFloat16))
}

fn home() -> Option<Home> {
    Some(Home::Memory(Arc::new(Memory::new(1 << 20).unwrap())))
}

#[test]
fn an_id_is_not_given_out_twice_and_a_model_ends_with_its_last_weight() {
    let mut catalog = Catalog::default();
    let models = ["Net", "Net"].map(|name| catalog.add_model(name));
    let ids = [0, 0, 1].map(|at| catalog.add(label("w"), Some(models[at]), None));
    assert_eq!(catalog.models()[models[1]].name, "Net #2");
    assert_eq!(ids.map(|id| catalog.remove(id).map(|_| catalog.models().len())), [2, 1, 0].map(Some));
    let new = catalog.add(label("w"), None, None);
    assert!(!ids.contains(&new) && ids.iter().all(|&id| catalog.get(id).is_none()) && catalog.len() == 1);
}

#[test]
fn a_weight_that_has_changed_takes_no_packed_form() {
    let mut catalog = Catalog::default();
    let model = Some(catalog.add_model("Net"));
    let [moved, written] = [(); 2].map(|()| catalog.add(label("w"), model, home()));
    let raw = catalog[moved].packable().unwrap().1.clone();
    catalog.set_home(moved, home());
    catalog.add_form(moved, &raw, Prepared::Packed(raw.clone()));
    catalog.note_access(written, &Access { written: Some((0..1).into()), ..Access::default() });
    assert!(catalog[moved].packed.is_none() && catalog[written].packable().is_none() && catalog[written].is_written);
}

#[test]
fn a_managed_tensor_is_transient_until_it_has_been_used_a_few_times() {
    let mut catalog = Catalog::default();
    let id = catalog.add(Label { is_cold: true, ..label("cache") }, None, home());
    let states = [(); 4].map(|()| (catalog.note_use(id, false), catalog[id].is_transient()));
    assert_eq!(states, [(true, true), (false, true), (false, true), (false, false)]);
}

#[test]
fn a_weight_goes_by_the_smallest_block_that_has_announced_it() {
    let mut catalog = Catalog::default();
    let ids = ["layers.0.up.weight", "layers.0.down.weight", "head"].map(|name| catalog.add(label(name), None, None));
    [("all", &ids[..]), ("mlp", &ids[..2]), ("again", &ids[..])]
        .into_iter()
        .for_each(|(name, ids)| catalog.name_block(name, ids));
    assert_eq!(ids.map(|id| catalog[id].block.as_ref().unwrap().0.clone()), ["layers.0: mlp", "layers.0: mlp", "all"]);
}
